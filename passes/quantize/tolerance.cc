#include "passes/quantize/tolerance.h"

#include "analysis/node_call.h"

namespace graphopt {

SideTable<ValueId, NodeId> FindExactUses(const Backward& backward) {
  const Graph& graph = backward.graph;
  SideTable<NodeId, bool> is_gradient;
  for (const NodeId tangent : backward.tangents) {
    if (tangent) is_gradient[tangent] = true;
  }
  for (const NodeId id : graph.nodes()) {
    for (const ValueId operand : graph.operands(id)) {
      if (is_gradient[graph.producer(operand)]) is_gradient[id] = true;
    }
  }

  SideTable<ValueId, NodeId> exact_uses;
  for (const NodeId id : graph.nodes_reversed()) {
    if (!graph[id].is_call()) continue;
    if (graph[id].call == nullptr) {
      for (const ValueId operand : graph.operands(id)) exact_uses[operand] = id;
      continue;
    }
    NodeId downstream;
    for (const ValueId result : graph.results(id)) {
      if (!is_gradient[id] && exact_uses[result]) downstream = exact_uses[result];
    }
    const NodeCall call(graph, id);
    for (size_t i = 0; i < call.args().size(); ++i) {
      const bool is_tolerant = BearsRounding(call, call.op().schema.parameters[i].name);
      const NodeId user = is_tolerant ? downstream : id;
      if (user) call.args()[i].ForEachRef([&](Ref ref) { exact_uses[call.value(ref)] = user; });
    }
  }
  return exact_uses;
}

}  // namespace graphopt
