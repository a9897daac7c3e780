#include "passes/budget/unused.h"

#include "rewrite/rewriter.h"

namespace graphopt {

void RemoveUnused(PassContext& context, absl::Span<const NodeId> replaced) {
  for (Unit& unit : context.units()) unit.facts.Clear();
  Rewriter rewriter(context, context.units().front());
  const Graph& graph = rewriter.graph();
  const absl::flat_hash_set<NodeId> is_replaced(replaced.begin(), replaced.end());
  std::vector<NodeId> last_first;
  for (const NodeId id : graph.nodes_reversed()) last_first.push_back(id);
  for (const NodeId id : last_first) {
    if (graph.is_erased(id) || !graph[id].is_call() || graph.is_used(id)) continue;
    if (!is_replaced.contains(id) && !rewriter.CanRemoveUnused(id)) continue;
    rewriter.Remove(id);
    rewriter.Commit({context.pass().name, "unused"});
  }
  context.units().front().facts.Clear();
}

}  // namespace graphopt
