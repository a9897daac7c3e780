#include "backends/backend.h"

#include "analysis/node_call.h"

namespace graphopt {

Cost Backend::PriceAll(const Module& module) const {
  Cost total;
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) total += Price(*graph, id);
  }
  return total;
}

bool Backend::IsFree(const Graph& graph, Facts& facts, NodeId node) const {
  // A pack of one is a weight that the host offers to store beside others.
  const auto is_offered = [&](ValueId operand) {
    return IsPack(graph, operand) && graph[graph.producer(operand)].syntax->members.size() == 1;
  };
  return Folds(facts, node) ||
         (Is(graph, node, Trait::kConcat) && std::ranges::all_of(graph.operands(node), is_offered));
}

bool Backend::HasBackward(const Graph& graph, NodeId node) const {
  const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
  return host.runs_autograd && graph[node].mode.grad &&
         std::ranges::any_of(graph.results(node), requires_grad);
}

double Backend::HandlingSeconds(const Graph& graph, NodeId node) const {
  return target.item_seconds * (std::max(graph.num_operands(node), 1U) - 1 +
                                kItemsPerResult * (std::max(graph.num_results(node), 1U) - 1));
}

std::optional<Cost> Backend::PriceView(const Graph& graph, NodeId node, double overhead,
                                       double traffic) const {
  if (!ViewedOperand(graph, node) || !EffectsOf(graph, node).writes.empty()) return std::nullopt;
  Cost cost{.calls = 1, .seconds = (target.view_seconds + HandlingSeconds(graph, node)) * overhead};
  if (!HasBackward(graph, node)) return cost;
  // The gradient of a view is a view, unless the view leaves elements out or repeats them.
  cost.seconds *= 2;
  const double whole = graph.type(graph.operand(node, 0)).bytes();
  const double viewed = graph.type(graph.result(node)).bytes();
  if (graph.num_results(node) == 1 && viewed == whole) return cost;
  cost.work_seconds = MovingSeconds(2 * std::max(whole, viewed), target) * traffic;
  cost.seconds += cost.work_seconds + target.call_seconds * overhead;
  return cost;
}

Cost Backend::Total(const Graph& graph, NodeId node, Cost work, double overhead,
                    double overhead_per_gradient) const {
  const bool has_backward = HasBackward(graph, node);
  if (has_backward && Is(graph, node, Trait::kConcat)) {
    overhead +=
        graph.num_operands(node) * kItemsPerResult * target.item_seconds + target.view_seconds;
  } else if (has_backward) {
    const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
    const auto gradients =
        static_cast<double>(std::ranges::count_if(graph.operands(node), requires_grad));
    overhead += std::max(overhead, gradients * overhead_per_gradient);
    work.work_seconds *= 1 + std::min(gradients, 2.0);  // At most two gradients are large.
  }
  work.seconds = overhead + work.work_seconds;
  return work;
}

}  // namespace graphopt
