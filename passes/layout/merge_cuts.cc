#include "passes/layout/merge_cuts.h"

#include <algorithm>
#include <tuple>

#include "passes/layout/layout.h"

namespace graphopt {
namespace {

// One call for several is a small gain, unless they are many or it also spares pieces in between.
constexpr int64_t kMinCuts = 4;
// Deeper nests shrink a few levels at a time, which keeps a refusal's cost bounded.
constexpr int kMaxDepth = 8;

// A piece of the source.
struct Taken {
  ValueId value;
  int64_t start, length;
  bool drops_axis = false;
  int depth = 0;
};

// Merges the cuts of one axis into an unbind if `drops_axis`, and else into a split.
class Merger {
 public:
  Merger(Rewriter& rewriter, Layout& layout, NodeId first, int axis, bool drops_axis)
      : rewriter_(rewriter),
        graph_(rewriter.graph()),
        layout_(layout),
        first_(first),
        source_(graph_.operand(first, 0)),
        axis_(axis),
        drops_axis_(drops_axis) {}

  Outcome Merge() {
    if (!graph_.type(source_).shape[axis_].is_constant() || MayBeTracked()) return {};
    const int64_t size = graph_.type(source_).shape[axis_].constant();
    const std::vector<Taken> cuts = FindCuts(size);
    const bool is_nested = std::ranges::any_of(cuts, [](const Taken& c) { return c.depth > 1; });
    const auto is_alone = [&](const Taken& cut) {
      return graph_.num_results(graph_.producer(cut.value)) == 1;
    };
    if ((is_nested ? cuts.size() < 2 : std::ranges::count_if(cuts, is_alone) < kMinCuts) ||
        (drops_axis_ && size > 2 * std::ssize(cuts)))
      return {};

    std::vector<int64_t> lengths, places;
    int64_t end = 0;
    for (const Taken& cut : cuts) {
      if (cut.start > end) lengths.push_back(cut.start - end);
      places.push_back(drops_axis_ ? cut.start : std::ssize(lengths));
      lengths.push_back(cut.length);
      end = cut.start + cut.length;
    }
    if (end < size) lengths.push_back(size - end);
    const Arg pieces = drops_axis_ ? rewriter_.Emit("unbind.int", {ToArg(source_), axis_})
                                   : rewriter_.Emit("split_with_sizes",
                                                    {ToArg(source_), Arg::List(lengths), axis_});
    for (size_t i = 0; i < cuts.size(); ++i) {
      rewriter_.Replace(cuts[i].value, pieces.items()[places[i]]);
      if (is_alone(cuts[i])) rewriter_.Remove(graph_.producer(cuts[i].value));
      rewriter_.StandsFor(cuts[i].value, ToValue(pieces.items()[places[i]]));
    }
    const Trade trade = rewriter_.Estimate();
    if (trade.removed.calls < 2) return {};
    return rewriter_.RefuseIfUnprofitable().value_or(
        Applied("cuts", fmt::format("{} cuts as one", trade.removed.calls)));
  }

 private:
  // Before autograd, the caller may yet write something that requires a gradient into a result.
  bool MayBeTracked() {
    Storage& storage = rewriter_.facts().storage();
    const bool is_pre_grad = rewriter_.context().module().stage == Stage::kPreGrad;
    return storage.IsWritten(source_) ||
           ((is_pre_grad || graph_.type(source_).requires_grad) && storage.Escapes(source_));
  }

  // Whether `user` only removes the axis, of length one, from `whole`.
  bool Squeezes(NodeId user, const Taken& whole) const {
    if (!drops_axis_ || whole.length != 1 || !IsLayoutOp(graph_, user) ||
        graph_[user].call->op->index_map != IndexMap::kReshape || graph_[user].has_recorded_types ||
        EffectsOf(graph_, user).aliases.empty())
      return false;
    Shape shape = graph_.type(whole.value).shape;
    shape.erase(shape.begin() + axis_);
    return shape == graph_.type(graph_.result(user)).shape;
  }

  // Adds the used pieces that `user` takes of `whole`, if it cuts the axis and comes no sooner.
  bool AddPieces(NodeId user, const Taken& whole, std::vector<Taken>& all) {
    if (graph_[user].mode != graph_[first_].mode || graph_.Precedes(user, first_) ||
        !rewriter_.facts().storage().InSameRegion(first_, user))
      return false;
    if (whole.depth > 0 && Squeezes(user, whole)) {
      all.push_back({graph_.result(user), whole.start, 1, /*drops_axis=*/true, whole.depth + 1});
      return true;
    }
    std::vector<Taken> pieces;
    for (const ValueId result : graph_.results(user)) {
      const std::optional<Cut> cut = layout_.CutOf(result);
      if (!cut || cut->axis != axis_ || cut->step != 1 || !cut->start.is_constant() ||
          !cut->length.is_constant() || cut->drops_axis > drops_axis_)
        return false;
      if (!graph_.has_uses(result)) continue;
      pieces.push_back({result, whole.start + cut->start.constant(), cut->length.constant(),
                        cut->drops_axis, whole.depth + 1});
    }
    all.insert(all.end(), pieces.begin(), pieces.end());
    return !pieces.empty();
  }

  // The pieces that are cut no further, in order and without overlaps.
  std::vector<Taken> FindCuts(int64_t size) {
    std::vector<Taken> all, leaves, cuts;
    for (const Graph::UseId use : graph_.uses(source_))
      AddPieces(graph_[use].user, {source_, 0, size}, all);
    for (size_t i = 0; i < all.size(); ++i) {
      const Taken piece = all[i];
      const bool is_inner = !piece.drops_axis && piece.depth < kMaxDepth &&
                            graph_.has_one_use(piece.value) &&
                            AddPieces(graph_[*graph_.uses(piece.value)].user, piece, all);
      if (!is_inner && piece.drops_axis == drops_axis_) leaves.push_back(piece);
    }
    std::ranges::stable_sort(leaves, {}, &Taken::start);
    for (const Taken& cut : leaves) {
      if (cuts.empty() || cuts.back().start + cuts.back().length <= cut.start) cuts.push_back(cut);
    }
    return cuts;
  }

  Rewriter& rewriter_;
  const Graph& graph_;
  Layout& layout_;
  NodeId first_;
  ValueId source_;
  int axis_;
  bool drops_axis_;
};

void MergeAll(PassContext& context) {
  if (context.runtime().fuses) return;
  for (Unit& unit : context.units()) {
    const Graph& graph = unit.graph;
    Rewriter rewriter(context, unit);
    Layout layout(rewriter);
    absl::flat_hash_set<std::tuple<ValueId, int, bool>> tried;
    rewriter.Sweep([&](NodeId id) {
      if (graph.num_results(id) == 0) return;
      const std::optional<Cut> cut = layout.CutOf(graph.result(id));
      if (!cut) return;
      for (const bool drops_axis : {true, false}) {
        if (graph.is_erased(id) ||
            !tried.emplace(graph.operand(id, 0), cut->axis, drops_axis).second)
          continue;
        Merger merger(rewriter, layout, id, cut->axis, drops_axis);
        rewriter.Try(context.pass(), id, [&] { return merger.Merge(); });
      }
    });
  }
}

}  // namespace

Pass MakeMergeCuts() {
  return {.name = "merge_cuts",
          .summary = "Takes many or nested selects, slices and splits of one tensor in one call",
          .run = MergeAll,
          .needs_normal_form = true};
}

}  // namespace graphopt
