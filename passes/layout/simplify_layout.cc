#include "passes/layout/simplify_layout.h"

#include <algorithm>

#include "analysis/shared_gradients.h"
#include "passes/layout/layout.h"

namespace graphopt {
namespace {

struct JoinOp {
  Join kind;
  int axis;
  bool operator==(const JoinOp&) const = default;
};

class Simplifier {
 public:
  explicit Simplifier(Rewriter& rewriter)
      : rewriter_(rewriter),
        graph_(rewriter.graph()),
        layout_(rewriter),
        first_new_id_(graph_.id_limit()) {}

  Outcome Simplify(NodeId id) {
    if (const std::optional<JoinOp> join = AsJoin(id)) return MergeOperands(id, *join);
    if (!IsLayoutOp(graph_, id) || graph_[id].has_recorded_types || graph_.num_results(id) == 0)
      return {};
    const NodeId producer = graph_.producer(graph_.operand(id, 0));
    if (const std::optional<JoinOp> join = AsJoin(producer)) return CutJoin(id, producer, *join);
    return OpName(graph_, id) == "unbind.int" ? UnbindUnmoved(id, producer) : ShortenChain(id);
  }

 private:
  // A cat or stack that neither promotes a dtype nor skips a legacy empty operand.
  std::optional<JoinOp> AsJoin(NodeId id) {
    const std::string_view name = OpName(graph_, id);
    if ((name != "cat" && name != "stack") || graph_[id].has_recorded_types) return std::nullopt;
    if (const auto known = joins_.find(id); known != joins_.end()) return known->second;
    const JoinOp join{name == "cat" ? Join::kCat : Join::kStack, NodeCall(graph_, id).axis("dim")};
    const Type& result = graph_.type(graph_.result(id));
    const bool is_plain = std::ranges::all_of(graph_.operands(id), [&](ValueId operand) {
      const Type& type = graph_.type(operand);
      return type.dtype == result.dtype && type.rank() + (name == "stack" ? 1 : 0) == result.rank();
    });
    return joins_[id] = is_plain ? std::optional(join) : std::nullopt;
  }

  // Whether the join's operands can stand in for it at `reader`.
  bool CanBypass(NodeId join, NodeId reader) {
    Storage& storage = rewriter_.facts().storage();
    return graph_[join].mode == graph_[reader].mode && storage.InSameRegion(join, reader) &&
           !storage.IsWrittenAfter(graph_.result(join), join);
  }

  bool CanInline(NodeId inner, NodeId outer) {
    if (OpName(graph_, inner) != "cat" || graph_.num_uses(inner) != 1) return false;
    // A cat that this sweep made waits for the next, or a growing one would be copied at each step.
    if (inner.index >= first_new_id_) return false;
    const auto is_written = [&](ValueId operand) {
      return rewriter_.facts().storage().IsWrittenAfter(operand, inner);
    };
    return AsJoin(inner) && AsJoin(inner) == AsJoin(outer) && CanBypass(inner, outer) &&
           std::ranges::none_of(graph_.operands(inner), is_written);
  }

  std::vector<ValueId> InlineNestedCats(NodeId id) {
    std::vector<ValueId> operands, open;
    std::ranges::reverse_copy(graph_.operands(id), std::back_inserter(open));
    while (!open.empty()) {
      const ValueId next = open.back();
      open.pop_back();
      if (CanInline(graph_.producer(next), id)) {
        std::ranges::reverse_copy(graph_.operands(graph_.producer(next)), std::back_inserter(open));
      } else {
        operands.push_back(next);
      }
    }
    return operands;
  }

  Outcome MergeOperands(NodeId id, JoinOp join) {
    const ValueId result = graph_.result(id);
    if (OpName(graph_, graph_.producer(graph_.operand(id, 0))) == "unsqueeze") {
      const std::vector<ValueId> views(graph_.operands(id).begin(), graph_.operands(id).end());
      if (const std::optional<Arg> stack =
              layout_.JoinBeforeViews(views, join.kind, join.axis, id)) {
        rewriter_.ReplaceWithFresh(result, *stack);
        return Applied("cat-as-stack");
      }
    }
    // Only the outermost of nested cats acts, or a long nest would take quadratic time.
    if (graph_.has_one_use(result) && CanInline(id, graph_[*graph_.uses(result)].user)) return {};
    const std::vector<ValueId> operands = InlineNestedCats(id);
    const std::vector<Layout::Part> parts = layout_.Merge(operands, join.kind, join.axis, id);
    const bool has_merged =
        std::ranges::any_of(parts, [](const auto& part) { return part.piece.has_value(); });
    if (!has_merged && std::ranges::equal(operands, graph_.operands(id))) return {};

    const bool is_lone_piece = parts.size() == 1 && has_merged;
    if (is_lone_piece) {
      const ValueId source = parts[0].piece->source();
      layout_.RequireUnseenGradient(source);
      if (graph_.type(source).shape != graph_.type(result).shape &&
          MayShareGradient(graph_, result) &&
          MayBecomeInputsGradient(graph_, rewriter_.facts().gradient_paths(), source, id))
        return Missed("alias-observable", "an input would get a view of a shared gradient");
      // A code generator would remove a plain copy.
      if (rewriter_.context().runtime().fuses &&
          rewriter_.facts().storage().WouldSaveCallers(result, source)) {
        return Missed("copy-observable", "the {} stays: {}", OpName(graph_, id),
                      rewriter_.blame().Sharing(result, source));
      }
    }
    const bool needs_copy =
        is_lone_piece && (!rewriter_.facts().storage().CanShare(result, parts[0].piece->source()) ||
                          !graph_[id].mode.grad);
    const Arg merged = layout_.Emit(parts, operands, join.kind, join.axis, needs_copy);
    rewriter_.ReplaceWithFresh(result, merged);
    return rewriter_.RefuseIfUnprofitable().value_or(Applied(has_merged ? "rejoin" : "nested-cat"));
  }

  // Where each operand of a join starts, and where the last one ends.
  const std::vector<int64_t>& BoundsOf(NodeId id, JoinOp join) {
    if (const auto known = bounds_.find(id); known != bounds_.end()) return known->second;
    std::vector<int64_t> bounds = {0};
    for (const ValueId operand : graph_.operands(id)) {
      const Size length = join.kind == Join::kStack ? 1 : graph_.type(operand).shape[join.axis];
      if (!length.is_constant()) break;
      bounds.push_back(bounds.back() + length.constant());
    }
    return bounds_[id] = std::move(bounds);
  }

  // The operand of the join that holds all of the cut, and where in it the cut starts.
  std::optional<std::pair<uint32_t, Size>> Locate(const Cut& cut, NodeId id, JoinOp join) {
    if (cut.step != 1 || !cut.start.is_constant() || !SurelyLessEqual(1, cut.length))
      return std::nullopt;
    const std::vector<int64_t>& bounds = BoundsOf(id, join);
    const auto end = std::ranges::upper_bound(bounds, cut.start.constant());
    if (end == bounds.end() || !SurelyLessEqual(cut.start + cut.length, *end)) return std::nullopt;
    return std::pair(static_cast<uint32_t>(end - bounds.begin() - 1), cut.start - *(end - 1));
  }

  Arg CutOperand(ValueId operand, const Cut& cut, const Size& start, JoinOp join) {
    const Arg x = ToArg(operand);
    if (join.kind == Join::kStack)
      return cut.drops_axis ? x : rewriter_.Emit("unsqueeze", {x, cut.axis});
    if (cut.drops_axis) return rewriter_.Emit("select.int", {x, cut.axis, start});
    if (cut.length == graph_.type(operand).shape[cut.axis]) return x;
    return rewriter_.Emit("slice.Tensor", {x, cut.axis, start, start + cut.length});
  }

  Outcome CutJoin(NodeId id, NodeId joined, JoinOp join) {
    const auto shape_of = [&](ValueId value) -> const Shape& { return graph_.type(value).shape; };
    // A split that undoes a cat needs no arithmetic, so its sizes may be symbolic.
    const bool is_mirror =
        join.kind == Join::kCat && OpName(graph_, id) == "split_with_sizes" &&
        std::ranges::equal(graph_.results(id), graph_.operands(joined), {}, shape_of, shape_of);
    Storage& storage = rewriter_.facts().storage();
    GradientPaths& paths = rewriter_.facts().gradient_paths();
    const ValueId whole = graph_.result(joined);
    absl::flat_hash_set<uint32_t> reached;
    std::vector<std::pair<ValueId, Arg>> cuts;
    for (const ValueId result : graph_.results(id)) {
      if (!graph_.has_uses(result)) continue;
      const std::optional<Cut> cut = layout_.CutOf(result);
      if (!cut || cut->axis != join.axis) return {};
      const auto place =
          is_mirror ? std::pair(graph_.result_index(result), Size(0)) : Locate(*cut, joined, join);
      if (!place) return {};
      const ValueId operand = graph_.operand(joined, place->first);
      if (!CanBypass(joined, id) || !storage.CanShare(whole, operand)) {
        const Blame blame = rewriter_.blame();
        std::string reason = "it runs in another grad mode or autocast state";
        if (!storage.InSameRegion(joined, id))
          reason = "its operands are " + blame.Barrier(joined, id);
        if (!storage.CanShare(whole, operand)) reason = blame.Sharing(whole, operand);
        return Missed("copy-observable", "not cancelled against the {} at {}: {}",
                      OpName(graph_, joined), blame.Where(joined), reason);
      }
      if (paths[result] == paths[whole]) reached.insert(place->first);
      cuts.emplace_back(result, CutOperand(operand, *cut, place->second, join));
    }
    if (cuts.empty()) return {};
    // Through the join every operand gets a gradient, if only of zeros.
    if (paths[whole] != GradientPaths::kEmpty && reached.size() != graph_.num_operands(joined)) {
      return Missed(
          "gradient-paths-differ",
          "not cancelled against the {} at {}: an operand's gradient could turn from zeros to None",
          OpName(graph_, joined), rewriter_.blame().Where(joined));
    }
    for (const auto& [result, cut] : cuts) rewriter_.ReplaceWithShared(result, cut);
    // Whatever `profit` says, one split is not worth many slices.
    if (const Trade trade = rewriter_.Estimate(); trade.added.calls > trade.removed.calls)
      return {};
    return rewriter_.RefuseIfUnprofitable().value_or(Applied("cut-of-join"));
  }

  // Stages `value` as one piece in the place of `old_value`, and says whether that takes fewer
  // calls. Whatever `profit` says, a chain is only ever replaced by a shorter one, so this ends.
  bool IsShorter(ValueId old_value, ValueId value, NodeId reader, size_t links) {
    const Piece piece = layout_.Describe(value, reader, links);
    if (piece.source() == value || !piece.IsEmittable(graph_.type(piece.source()).shape) ||
        !rewriter_.facts().storage().CanShare(old_value, piece.source())) {
      return false;
    }
    rewriter_.ReplaceWithFresh(old_value,
                               piece.Emit(rewriter_, ToArg(piece.source()), /*fresh=*/false));
    const Trade trade = rewriter_.Estimate();
    return trade.added.calls < trade.removed.calls && trade.pays();
  }

  bool IsSoleView(NodeId id) const { return IsLayoutOp(graph_, id) && graph_.num_uses(id) == 1; }

  // An axis need not move to be unbound. Where it stays, the backward stacks the gradients straight
  // into the source's layout, which spares a copy.
  Outcome UnbindUnmoved(NodeId id, NodeId permute) {
    if (OpName(graph_, permute) != "permute" || !IsSoleView(permute) ||
        graph_[permute].has_recorded_types || graph_[permute].mode != graph_[id].mode)
      return {};
    const ValueId source = graph_.operand(permute, 0);
    Storage& storage = rewriter_.facts().storage();
    if (storage.IsWrittenAfter(source, permute) || !storage.InSameRegion(permute, id)) return {};

    std::vector<int> order = NodeCall(graph_, permute).axes("dims");
    const auto unbound = order.begin() + NodeCall(graph_, id).axis("dim");
    const int axis = *unbound;
    order.erase(unbound);
    if (!std::ranges::is_sorted(order)) return {};
    rewriter_.ReplaceNode(id, rewriter_.Emit("unbind.int", {ToArg(source), axis}));
    return Applied("unbind-unmoved");
  }

  Outcome ShortenChain(NodeId id) {
    const ValueId operand = graph_.operand(id, 0), result = graph_.result(id);
    if (graph_.num_results(id) != 1 || EffectsOf(graph_, id).aliases.empty()) return {};
    const NodeId producer = graph_.producer(operand);
    if (!IsSoleView(producer) && graph_.type(operand) != graph_.type(result))
      return PassPointwise(id, producer);
    if (IsShorter(result, result, id, SIZE_MAX)) return Applied("view-chain");
    rewriter_.Discard();
    // A view that others share stays anyway, so it may be the better source.
    const bool has_more =
        IsSoleView(producer) && IsLayoutOp(graph_, graph_.producer(graph_.operand(producer, 0)));
    return has_more && IsShorter(result, result, id, 2) ? Applied("view-chain") : Outcome();
  }

  // A pointwise op does not mind the order of axes, so a permute before it can join a view after
  // it.
  Outcome PassPointwise(NodeId id, NodeId pointwise) {
    const Node& node = graph_[pointwise];
    if (node.call == nullptr || !node.call->op->is_elementwise() || node.has_recorded_types ||
        graph_.num_operands(pointwise) != 1 || graph_.num_uses(pointwise) != 1)
      return {};
    const NodeId permute = graph_.producer(graph_.operand(pointwise, 0));
    if (OpName(graph_, permute) != "permute" || !IsSoleView(permute) ||
        graph_[permute].has_recorded_types || graph_[permute].mode != node.mode ||
        graph_[id].mode != node.mode || !EffectsOf(graph_, pointwise).is_pure() ||
        !EffectsOf(graph_, pointwise).aliases.empty())
      return {};
    const ValueId source = graph_.operand(permute, 0);
    Storage& storage = rewriter_.facts().storage();
    if (storage.IsWrittenAfter(source, permute) || !storage.InSameRegion(permute, id)) return {};

    Arg value = ToArg(source);
    for (const NodeId step : {pointwise, permute, id}) {
      Args args = rewriter_.ArgumentsOf(step);
      const ValueId first = graph_.operand(step, 0);
      for (Arg& arg : args)
        arg.ReplaceRefs([&](Ref ref) { return ToValue(ref) == first ? value : ref; });
      rewriter_.InsertBefore(id, step);
      value = rewriter_.Emit(*graph_[step].call->op, std::move(args));
    }
    return IsShorter(graph_.result(id), ToValue(value), id, 2) ? Applied("past-pointwise")
                                                               : Outcome();
  }

  Rewriter& rewriter_;
  const Graph& graph_;
  Layout layout_;
  uint32_t first_new_id_;
  absl::flat_hash_map<NodeId, std::optional<JoinOp>> joins_;
  absl::flat_hash_map<NodeId, std::vector<int64_t>> bounds_;
};

void SimplifyAll(PassContext& context) {
  for (Unit& unit : context.units()) {
    Rewriter rewriter(context, unit);
    Simplifier simplifier(rewriter);
    rewriter.Sweep([&](NodeId id) {
      if (unit.graph[id].call == nullptr) return;
      rewriter.Try(context.pass(), id, [&] { return simplifier.Simplify(id); });
    });
  }
}

}  // namespace

Pass MakeSimplifyLayout() {
  return {.name = "simplify_layout",
          .summary = "Cancels splits against cats and stacks, and shortens chains of views",
          .run = SimplifyAll,
          .needs_normal_form = true,
          .removes_calls = true};
}

}  // namespace graphopt
