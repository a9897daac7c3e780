#include "passes/cleanup/merge_common_subexpressions.h"

#include <absl/container/flat_hash_set.h>

#include "pass/rewriter.h"

namespace graphopt {
namespace {

// Hashes and compares nodes by what they compute. A visited node's operands no longer change.
struct Expression {
  const Graph& graph;

  size_t operator()(NodeId id) const {
    size_t hash = absl::HashOf(graph[id].call);
    for (const ValueId operand : graph.operands(id)) hash = absl::HashOf(hash, operand);
    return hash;
  }
  bool operator()(NodeId a, NodeId b) const {
    return graph[a].call == graph[b].call && graph[a].mode == graph[b].mode &&
           graph.num_results(a) == graph.num_results(b) &&
           std::ranges::equal(graph.operands(a), graph.operands(b));
  }
};

Outcome Merge(Rewriter& rewriter, NodeId first, NodeId repeat) {
  const Graph& graph = rewriter.graph();
  Storage& storage = rewriter.facts().storage();
  const auto has_changed = [&](ValueId operand) { return storage.IsWrittenAfter(operand, first); };
  if (!storage.InSameRegion(first, repeat) || std::ranges::any_of(graph.operands(first), has_changed)) {
    return Missed("operand-written", "an operand may be written after the first such call");
  }
  const bool is_view = !EffectsOf(graph, first).aliases.empty() &&
                       graph[first].call->op->stride_use != StrideUse::kViewOrCopy;
  Args results;
  for (uint32_t i = 0; i < graph.num_results(first); ++i) {
    const ValueId a = graph.result(first, i), b = graph.result(repeat, i);
    if (storage.IsWrittenAfter(a, first) || storage.IsWrittenAfter(b, repeat)) {
      return Missed("result-written", "one of the two results is written later");
    }
    if (is_view ? storage.IsReturned(a) && storage.IsReturned(b)
                : storage.Escapes(a) && storage.Escapes(b)) {
      return Missed("both-returned", "the caller gets both results, which must stay separate");
    }
    results.push_back(ToArg(a));
  }
  rewriter.ReplaceNode(repeat, Arg::List(results));
  rewriter.MergeOrigins();
  return Applied("repeat");
}

void MergeAll(PassContext& context) {
  for (Unit& unit : context.units()) {
    const Graph& graph = unit.graph;
    Rewriter rewriter(context, unit);
    absl::flat_hash_set<NodeId, Expression, Expression> seen(0, {graph}, {graph});
    rewriter.Sweep([&](NodeId id) {
      if (graph[id].call == nullptr || graph.num_results(id) == 0) return;
      const auto [first, is_new] = seen.insert(id);
      if (is_new || !EffectsOf(graph, id).is_pure()) return;
      const NodeId earlier = *first;
      if (!graph.is_erased(earlier) &&
          rewriter.Try(context.pass(), id, [&] { return Merge(rewriter, earlier, id); })) {
        return;
      }
      // Later calls have the better chance with the nearer one.
      seen.erase(first);
      seen.insert(id);
    });
  }
}

}  // namespace

Pass MakeMergeCommonSubexpressions() {
  return {.name = "merge_common_subexpressions",
          .summary = "Computes equal calls once",
          .run = MergeAll,
          .needs_normal_form = true};
}

}  // namespace graphopt
