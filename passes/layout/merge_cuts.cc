// Takes many slices of one tensor in one call, as the backward of a stack of weights does.
//
//   before:  a = select(g, 0, 0)        after:  a, b, c, d = unbind(g, 0)
//            b = select(g, 0, 1) ...
//
// A slice that is only sliced further along the same axis is seen through. So a split of a split is
// one split, and a split whose slices are squeezed is an unbind.
//
// Legal:    the slices do not overlap. Autograd forbids writes to such views, so none that it may
//           track is written or returned.
// Pays:     a call for each slice. Under a code generator they are free anyway.
// Numerics: bit-exact.
// Cost:     linear, but for sorting the slices.
#include <algorithm>
#include <tuple>

#include "passes/layout/layout.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// One call for several is a small gain, unless they are many or it also spares slices in between.
constexpr int64_t kMinSlices = 4;
// Deeper nests shrink a few levels at a time, which keeps a refusal's cost bounded.
constexpr int kMaxDepth = 8;

// A slice of the source.
struct Taken {
  ValueId value;
  int64_t start, length;
  bool drops_axis = false;
  int depth = 0;
};

// Merges the slices of one axis into an unbind if `drops_axis`, and else into a split.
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
    const std::vector<Taken> slices = FindSlices(size);
    const bool is_nested = std::ranges::any_of(slices, [](const Taken& c) { return c.depth > 1; });
    const auto is_alone = [&](const Taken& slice) {
      return graph_.num_results(graph_.producer(slice.value)) == 1;
    };
    if ((is_nested ? slices.size() < 2 : std::ranges::count_if(slices, is_alone) < kMinSlices) ||
        (drops_axis_ && size > 2 * std::ssize(slices)))
      return {};

    std::vector<int64_t> lengths, places;
    int64_t end = 0;
    for (const Taken& slice : slices) {
      if (slice.start > end) lengths.push_back(slice.start - end);
      places.push_back(drops_axis_ ? slice.start : std::ssize(lengths));
      lengths.push_back(slice.length);
      end = slice.start + slice.length;
    }
    if (end < size) lengths.push_back(size - end);
    const Arg results = drops_axis_ ? rewriter_.Emit("unbind.int", {ToArg(source_), axis_})
                                    : rewriter_.Emit("split_with_sizes",
                                                     {ToArg(source_), Arg::List(lengths), axis_});
    for (size_t i = 0; i < slices.size(); ++i) {
      rewriter_.Replace(slices[i].value, results.items()[places[i]]);
      if (is_alone(slices[i])) rewriter_.Remove(graph_.producer(slices[i].value));
    }
    const CostChange change = rewriter_.Estimate();
    if (change.removed.calls < 2) return {};
    return rewriter_.RefuseIfUnprofitable().value_or(
        Applied("slices", fmt::format("{} slices as one", change.removed.calls)));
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
        graph_[user].call->op->layout_kind != LayoutKind::kReshape ||
        graph_[user].has_recorded_types || EffectsOf(graph_, user).aliases.empty())
      return false;
    Shape shape = graph_.type(whole.value).shape;
    shape.erase(shape.begin() + axis_);
    return shape == graph_.type(graph_.result(user)).shape;
  }

  // Adds the used slices that `user` takes of `whole`, if it slices the axis and comes no sooner.
  bool AddSlices(NodeId user, const Taken& whole, std::vector<Taken>& all) {
    if (graph_[user].mode != graph_[first_].mode || graph_.Precedes(user, first_) ||
        !rewriter_.facts().storage().InSameRegion(first_, user))
      return false;
    if (whole.depth > 0 && Squeezes(user, whole)) {
      all.push_back({graph_.result(user), whole.start, 1, /*drops_axis=*/true, whole.depth + 1});
      return true;
    }
    std::vector<Taken> slices;
    for (const ValueId result : graph_.results(user)) {
      const std::optional<Slice> slice = layout_.SliceOf(result);
      if (!slice || slice->axis != axis_ || slice->step != 1 || !slice->start.is_constant() ||
          !slice->length.is_constant() || slice->drops_axis > drops_axis_)
        return false;
      if (!graph_.has_uses(result)) continue;
      slices.push_back({result, whole.start + slice->start.constant(), slice->length.constant(),
                        slice->drops_axis, whole.depth + 1});
    }
    all.insert(all.end(), slices.begin(), slices.end());
    return !slices.empty();
  }

  // The slices that are sliced no further, in order and without overlaps.
  std::vector<Taken> FindSlices(int64_t size) {
    std::vector<Taken> all, leaves, slices;
    for (const Graph::UseId use : graph_.uses(source_))
      AddSlices(graph_[use].user, {source_, 0, size}, all);
    for (size_t i = 0; i < all.size(); ++i) {
      const Taken slice = all[i];
      const bool is_inner = !slice.drops_axis && slice.depth < kMaxDepth &&
                            graph_.has_one_use(slice.value) &&
                            AddSlices(graph_[*graph_.uses(slice.value)].user, slice, all);
      if (!is_inner && slice.drops_axis == drops_axis_) leaves.push_back(slice);
    }
    // The order of uses would not survive saving and loading.
    std::ranges::stable_sort(leaves, [this](const Taken& a, const Taken& b) {
      if (a.start != b.start) return a.start < b.start;
      if (a.length != b.length) return a.length < b.length;
      return graph_.Precedes(graph_.producer(a.value), graph_.producer(b.value));
    });
    for (const Taken& slice : leaves) {
      if (slices.empty() || slices.back().start + slices.back().length <= slice.start)
        slices.push_back(slice);
    }
    return slices;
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
  if (context.backend().behaviour.picks_layouts) return;
  for (Unit& unit : context.units()) {
    const Graph& graph = unit.graph;
    Rewriter rewriter(context, unit);
    Layout layout(rewriter);
    absl::flat_hash_set<std::tuple<ValueId, int, bool>> tried;
    rewriter.Sweep([&](NodeId id) {
      if (graph.num_results(id) == 0) return;
      const std::optional<Slice> slice = layout.SliceOf(graph.result(id));
      if (!slice) return;
      for (const bool drops_axis : {true, false}) {
        if (graph.is_erased(id) ||
            !tried.emplace(graph.operand(id, 0), slice->axis, drops_axis).second)
          continue;
        Merger merger(rewriter, layout, id, slice->axis, drops_axis);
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
