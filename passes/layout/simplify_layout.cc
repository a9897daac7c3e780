// Replaces data movement with its cheapest equivalent, by the algebra in view.h.
//
//   before:  a, b = split(x, [2, 6], dim=1)      after:  z = relu(x)
//            y = cat([a, b], dim=1)
//            z = relu(y)
//
// It merges neighbouring operands of a cat or stack, inlines a nested cat, takes a slice of a
// concat from the concat's operand, unbinds an axis where it lies, and shortens chains of views,
// even past a pointwise op.
//
// Legal:    source, order, offset and axis are proved equal. A copy becomes a view only if nobody
//           can observe it through writes, outputs or strides, and no gradient turns to None.
// Pays:     by the cost model.
// Numerics: bit-exact.
// Cost:     linear in the concat's operands.
#include <algorithm>

#include "analysis/shared_gradients.h"
#include "passes/layout/layout.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

struct Concat {
  ConcatKind kind;
  int axis;
  bool operator==(const Concat&) const = default;
};

class Simplifier {
 public:
  explicit Simplifier(Rewriter& rewriter)
      : rewriter_(rewriter),
        graph_(rewriter.graph()),
        layout_(rewriter),
        first_new_id_(graph_.id_limit()) {}

  Outcome Simplify(NodeId id) {
    if (const std::optional<Concat> concat = AsConcat(id)) return MergeOperands(id, *concat);
    if (!IsLayoutOp(graph_, id) || graph_[id].has_recorded_types || graph_.num_results(id) == 0)
      return {};
    const NodeId producer = graph_.producer(graph_.operand(id, 0));
    if (const std::optional<Concat> concat = AsConcat(producer))
      return SliceConcat(id, producer, *concat);
    return OpName(graph_, id) == "unbind.int" ? UnbindUnmoved(id, producer) : ShortenChain(id);
  }

 private:
  // A cat or stack that neither promotes a dtype nor skips a legacy empty operand.
  std::optional<Concat> AsConcat(NodeId id) {
    const std::string_view name = OpName(graph_, id);
    if (!Is(graph_, id, Trait::kConcat) || graph_[id].has_recorded_types) return std::nullopt;
    if (const auto known = concats_.find(id); known != concats_.end()) return known->second;
    const Concat concat{name == "cat" ? ConcatKind::kCat : ConcatKind::kStack,
                        NodeCall(graph_, id).axis("dim")};
    const Type& result = graph_.type(graph_.result(id));
    const bool is_plain = std::ranges::all_of(graph_.operands(id), [&](ValueId operand) {
      const Type& type = graph_.type(operand);
      return type.dtype == result.dtype && type.rank() + (name == "stack" ? 1 : 0) == result.rank();
    });
    return concats_[id] = is_plain ? std::optional(concat) : std::nullopt;
  }

  // Whether the concat's operands can stand in for it at `reader`.
  bool CanBypass(NodeId concat, NodeId reader) {
    Storage& storage = rewriter_.facts().storage();
    return graph_[concat].mode == graph_[reader].mode && storage.InSameRegion(concat, reader) &&
           !storage.IsWrittenAfter(graph_.result(concat), concat);
  }

  bool CanInline(NodeId inner, NodeId outer) {
    if (OpName(graph_, inner) != "cat" || graph_.num_uses(inner) != 1) return false;
    // A cat that this sweep made waits for the next, or a growing one would be copied at each step.
    if (inner.index >= first_new_id_) return false;
    return AsConcat(inner) && AsConcat(inner) == AsConcat(outer) && rewriter_.CanMove(inner, outer);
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

  Outcome MergeOperands(NodeId id, Concat concat) {
    const ValueId result = graph_.result(id);
    if (OpName(graph_, graph_.producer(graph_.operand(id, 0))) == "unsqueeze") {
      const std::vector<ValueId> views(graph_.operands(id).begin(), graph_.operands(id).end());
      if (const std::optional<Arg> stack =
              layout_.ConcatBeforeViews(views, concat.kind, concat.axis, id)) {
        rewriter_.Replace(result, *stack);
        return Applied("cat-as-stack");
      }
    }
    // Only the outermost of nested cats acts, or a long nest would take quadratic time.
    if (graph_.has_one_use(result) && CanInline(id, graph_[*graph_.uses(result)].user)) return {};
    const std::vector<ValueId> operands = InlineNestedCats(id);
    const std::vector<Layout::Part> parts = layout_.Merge(operands, concat.kind, concat.axis, id);
    const bool has_merged =
        std::ranges::any_of(parts, [](const auto& part) { return part.view.has_value(); });
    if (!has_merged && std::ranges::equal(operands, graph_.operands(id))) return {};

    const bool is_one_view = parts.size() == 1 && has_merged;
    if (is_one_view) {
      const ValueId source = parts[0].view->source();
      layout_.RequireUnseenGradient(source);
      if (graph_.type(source).shape != graph_.type(result).shape &&
          MayShareGradient(graph_, result) &&
          MayBecomeInputsGradient(graph_, rewriter_.facts().gradient_paths(), source, id))
        return Missed(kAliasObservable, "an input would get a view of a shared gradient");
      // A code generator would remove a plain copy.
      if (rewriter_.context().backend().behaviour.removes_copies &&
          rewriter_.facts().storage().WouldSaveCallers(result, source)) {
        return Missed(kCopyObservable, "the {} stays: {}", OpName(graph_, id),
                      rewriter_.blame().Sharing(result, source));
      }
    }
    const bool needs_copy =
        is_one_view && (!rewriter_.facts().storage().CanShare(result, parts[0].view->source()) ||
                        !graph_[id].mode.grad);
    const Arg merged = layout_.Emit(parts, operands, concat.kind, concat.axis, needs_copy);
    rewriter_.ReplaceWithFresh(result, merged);
    return rewriter_.RefuseIfUnprofitable().value_or(Applied(has_merged ? "rejoin" : "nested-cat"));
  }

  // Where each operand of a concat starts, and where the last one ends.
  const std::vector<int64_t>& BoundsOf(NodeId id, Concat concat) {
    if (const auto known = bounds_.find(id); known != bounds_.end()) return known->second;
    std::vector<int64_t> bounds = {0};
    for (const ValueId operand : graph_.operands(id)) {
      const Size length =
          concat.kind == ConcatKind::kStack ? 1 : graph_.type(operand).shape[concat.axis];
      if (!length.is_constant()) break;
      bounds.push_back(bounds.back() + length.constant());
    }
    return bounds_[id] = std::move(bounds);
  }

  // The operand of the concat that holds all of the slice, and where in it the slice starts.
  std::optional<std::pair<uint32_t, Size>> Locate(const Slice& slice, NodeId id, Concat concat) {
    if (slice.step != 1 || !slice.start.is_constant() || !SurelyLessEqual(1, slice.length))
      return std::nullopt;
    const std::vector<int64_t>& bounds = BoundsOf(id, concat);
    const auto end = std::ranges::upper_bound(bounds, slice.start.constant());
    if (end == bounds.end() || !SurelyLessEqual(slice.start + slice.length, *end))
      return std::nullopt;
    return std::pair(static_cast<uint32_t>(end - bounds.begin() - 1), slice.start - *(end - 1));
  }

  Arg SliceOperand(ValueId operand, const Slice& slice, const Size& start, Concat concat) {
    const Arg x = ToArg(operand);
    if (concat.kind == ConcatKind::kStack)
      return slice.drops_axis ? x : rewriter_.Emit("unsqueeze", {x, slice.axis});
    if (slice.drops_axis) return rewriter_.Emit("select.int", {x, slice.axis, start});
    if (slice.length == graph_.type(operand).shape[slice.axis]) return x;
    return rewriter_.Emit("slice.Tensor", {x, slice.axis, start, start + slice.length});
  }

  Outcome SliceConcat(NodeId id, NodeId producer, Concat concat) {
    const auto shape_of = [&](ValueId value) -> const Shape& { return graph_.type(value).shape; };
    // A split that undoes a cat needs no arithmetic, so its sizes may be symbolic.
    const bool is_mirror =
        concat.kind == ConcatKind::kCat && OpName(graph_, id) == "split_with_sizes" &&
        std::ranges::equal(graph_.results(id), graph_.operands(producer), {}, shape_of, shape_of);
    Storage& storage = rewriter_.facts().storage();
    GradientPaths& paths = rewriter_.facts().gradient_paths();
    const ValueId whole = graph_.result(producer);
    absl::flat_hash_set<uint32_t> reached;
    std::vector<std::pair<ValueId, Arg>> slices;
    for (const ValueId result : graph_.results(id)) {
      if (!graph_.has_uses(result)) continue;
      const std::optional<Slice> slice = layout_.SliceOf(result);
      if (!slice || slice->axis != concat.axis) return {};
      const auto place = is_mirror ? std::pair(graph_.result_index(result), Size(0))
                                   : Locate(*slice, producer, concat);
      if (!place) return {};
      const ValueId operand = graph_.operand(producer, place->first);
      if (!CanBypass(producer, id) || !storage.CanShare(whole, operand)) {
        const Blame blame = rewriter_.blame();
        std::string reason = "it runs in another grad mode or autocast state";
        if (!storage.InSameRegion(producer, id))
          reason = "its operands are " + blame.Barrier(producer, id);
        if (!storage.CanShare(whole, operand)) reason = blame.Sharing(whole, operand);
        return Missed(kCopyObservable, "not cancelled against the {} at {}: {}",
                      OpName(graph_, producer), blame.Where(producer), reason);
      }
      if (paths[result] == paths[whole]) reached.insert(place->first);
      slices.emplace_back(result, SliceOperand(operand, *slice, place->second, concat));
    }
    if (slices.empty()) return {};
    // Through the concat every operand gets a gradient, if only of zeros.
    if (paths[whole] != GradientPaths::kEmpty && reached.size() != graph_.num_operands(producer)) {
      return Missed(
          kGradientPathsDiffer,
          "not cancelled against the {} at {}: an operand's gradient could turn from zeros to None",
          OpName(graph_, producer), rewriter_.blame().Where(producer));
    }
    for (const auto& [result, slice] : slices) rewriter_.Replace(result, slice);
    // Whatever `profit` says, one split is not worth many slices.
    if (const CostChange change = rewriter_.Estimate(); change.added.calls > change.removed.calls)
      return {};
    return rewriter_.RefuseIfUnprofitable().value_or(Applied("slice-of-concat"));
  }

  // Stages `value` as one view in the place of `old_value`, and says whether that takes fewer
  // calls. Whatever `profit` says, a chain is only ever replaced by a shorter one, so this ends.
  bool IsShorter(ValueId old_value, ValueId value, NodeId reader, size_t links) {
    const View view = layout_.Describe(value, reader, links);
    if (view.source() == value || !view.IsEmittable(graph_.type(view.source()).shape) ||
        !rewriter_.facts().storage().CanShare(old_value, view.source())) {
      return false;
    }
    rewriter_.ReplaceWithFresh(old_value,
                               view.Emit(rewriter_, ToArg(view.source()), /*fresh=*/false));
    const CostChange change = rewriter_.Estimate();
    return change.added.calls < change.removed.calls && change.pays();
  }

  bool IsSoleView(NodeId id) const { return IsLayoutOp(graph_, id) && graph_.num_uses(id) == 1; }

  // An axis need not move to be unbound. Where it stays, the backward stacks the gradients straight
  // into the source's layout, which spares a copy.
  Outcome UnbindUnmoved(NodeId id, NodeId permute) {
    if (OpName(graph_, permute) != "permute" || !IsSoleView(permute) ||
        graph_[permute].has_recorded_types)
      return {};
    const ValueId source = graph_.operand(permute, 0);
    rewriter_.RelyOn(permute);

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

  // A pointwise op does not mind the order of axes, so a permute before it can merge with a view
  // after it.
  Outcome PassPointwise(NodeId id, NodeId pointwise) {
    const Node& node = graph_[pointwise];
    if (node.call == nullptr || !node.call->op->is(Trait::kPointwise) || node.has_recorded_types ||
        graph_.num_operands(pointwise) != 1 || graph_.num_uses(pointwise) != 1)
      return {};
    const NodeId permute = graph_.producer(graph_.operand(pointwise, 0));
    if (OpName(graph_, permute) != "permute" || !IsSoleView(permute) ||
        graph_[permute].has_recorded_types || !EffectsOf(graph_, pointwise).is_pure() ||
        !EffectsOf(graph_, pointwise).aliases.empty())
      return {};
    const ValueId source = graph_.operand(permute, 0);
    rewriter_.RelyOn(permute);
    rewriter_.RelyOn(pointwise);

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
  absl::flat_hash_map<NodeId, std::optional<Concat>> concats_;
  absl::flat_hash_map<NodeId, std::vector<int64_t>> bounds_;
};

void SimplifyAll(PassContext& context) {
  for (Unit& unit : context.units()) {
    Rewriter rewriter(context, unit);
    Simplifier simplifier(rewriter);
    rewriter.Sweep([&](NodeId id) {
      if (!IsLayoutOp(unit.graph, id) && !Is(unit.graph, id, Trait::kConcat)) return;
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
