#include "analysis/node_call.h"

namespace graphopt {

Effects EffectsOf(const Graph& graph, NodeId node) {
  if (!graph[node].is_call()) return {};
  if (graph[node].call != nullptr) return EffectsOf(NodeCall(graph, node));
  return graph[node].syntax->effects.value_or(Effects{.barrier = true});
}

ValueId ViewedOperand(const Graph& graph, NodeId node) {
  const Effects effects = EffectsOf(graph, node);
  if (effects.aliases.empty() || graph.num_results(node) == 0) return {};
  const ValueId operand = graph.operand(node, effects.aliases.front());
  const Call* call = graph[node].call;
  const bool may_copy = call != nullptr && call->op->stride_use == StrideUse::kViewOrCopy;
  const bool was_compacted = may_copy && graph.type(graph.result(node)).is_contiguous() &&
                             !graph.type(operand).is_contiguous();
  return was_compacted ? ValueId() : operand;
}

bool IsRemovable(const Graph& graph, NodeId node) {
  const Call* call = graph[node].call;
  if (call == nullptr) return graph[node].kind() == NodeKind::kGetAttr && graph[node].syntax->value;
  return !call->op->is(Trait::kChecksData) && EffectsOf(graph, node).is_pure();
}

}  // namespace graphopt
