#include "passes/layout/merge_cuts.h"

#include <algorithm>

#include "passes/layout/layout.h"

namespace graphopt {
namespace {

constexpr size_t kMinCuts = 4;

struct Taken {
  NodeId node;
  int64_t start, length;
};

// The cuts of the same tensor that are like `first`, do not overlap, and come no sooner.
std::vector<Taken> FindCuts(Rewriter& rewriter, Layout& layout, NodeId first, int axis) {
  const Graph& graph = rewriter.graph();
  std::vector<Taken> all, cuts;
  for (const Graph::UseId use : graph.uses(graph.operand(first, 0))) {
    const NodeId user = graph[use].user;
    if (OpName(graph, user) != OpName(graph, first) || graph[user].mode != graph[first].mode ||
        graph.Precedes(user, first) || !rewriter.facts().storage().InSameRegion(first, user))
      continue;
    const std::optional<Cut> cut = layout.CutOf(graph.result(user));
    if (cut && cut->axis == axis && cut->step == 1 && cut->start.is_constant() &&
        cut->length.is_constant())
      all.push_back({user, cut->start.constant(), cut->length.constant()});
  }
  std::ranges::stable_sort(all, {}, &Taken::start);
  for (const Taken& cut : all) {
    if (cuts.empty() || cuts.back().start + cuts.back().length <= cut.start) cuts.push_back(cut);
  }
  return cuts;
}

Outcome MergeCuts(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  Layout layout(rewriter);
  const ValueId source = graph.operand(id, 0);
  const std::optional<Cut> first = layout.CutOf(graph.result(id));
  if (!first || !graph.type(source).shape[first->axis].is_constant()) return {};
  Storage& storage = rewriter.facts().storage();
  const bool may_be_tracked =
      storage.IsWritten(source) || (graph.type(source).requires_grad && storage.Escapes(source));
  const std::vector<Taken> cuts = FindCuts(rewriter, layout, id, first->axis);
  const int64_t size = graph.type(source).shape[first->axis].constant();
  if (may_be_tracked || cuts.size() < kMinCuts ||
      (first->drops_axis && size > 2 * std::ssize(cuts)))
    return {};

  std::vector<int64_t> lengths, places;
  int64_t end = 0;
  for (const Taken& cut : cuts) {
    if (cut.start > end) lengths.push_back(cut.start - end);
    places.push_back(first->drops_axis ? cut.start : std::ssize(lengths));
    lengths.push_back(cut.length);
    end = cut.start + cut.length;
  }
  if (end < size) lengths.push_back(size - end);
  const Arg pieces =
      first->drops_axis
          ? rewriter.Emit("unbind.int", {ToArg(source), first->axis})
          : rewriter.Emit("split_with_sizes", {ToArg(source), Arg::List(lengths), first->axis});
  for (size_t i = 0; i < cuts.size(); ++i) {
    rewriter.ReplaceNode(cuts[i].node, pieces.items()[places[i]]);
    rewriter.StandsFor(graph.result(cuts[i].node), ToValue(pieces.items()[places[i]]));
  }
  return rewriter.RefuseIfUnprofitable().value_or(
      Applied("cuts", fmt::format("{} cuts as one", cuts.size())));
}

void MergeAll(PassContext& context) {
  if (context.runtime().fuses) return;
  for (Unit& unit : context.units()) {
    const Graph& graph = unit.graph;
    Rewriter rewriter(context, unit);
    absl::flat_hash_set<std::pair<ValueId, const Op*>> tried;
    rewriter.Sweep([&](NodeId id) {
      const std::string_view name = OpName(graph, id);
      if ((name != "select.int" && name != "slice.Tensor") ||
          graph.num_uses(graph.producer(graph.operand(id, 0))) < kMinCuts)
        return;
      if (tried.emplace(graph.operand(id, 0), graph[id].call->op).second)
        rewriter.Try(context.pass(), id, [&] { return MergeCuts(rewriter, id); });
    });
  }
}

}  // namespace

Pass MakeMergeCuts() {
  return {.name = "merge_cuts",
          .summary = "Takes many selects or slices of one tensor in one call",
          .stages = {Stage::kPostGrad},
          .run = MergeAll,
          .needs_normal_form = true};
}

}  // namespace graphopt
