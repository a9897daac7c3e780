#include "analysis/node_call.h"

namespace graphopt {

Effects EffectsOf(const Graph& graph, NodeId node) {
  if (!graph[node].is_call()) return {};
  if (graph[node].call != nullptr) return EffectsOf(NodeCall(graph, node));
  return graph[node].syntax->effects.value_or(Effects{.barrier = true});
}

}  // namespace graphopt
