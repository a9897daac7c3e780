#include "analysis/node_call.h"
#include "backends/backend.h"

namespace graphopt {

Cost EagerBackend::Price(const Graph& graph, NodeId node) const {
  if (!graph[node].is_call()) return {};
  if (const std::optional<Cost> view = PriceView(graph, node, 1, 1)) return *view;
  const Op* op = graph[node].call != nullptr ? graph[node].call->op : nullptr;
  Cost work = MeasureWork(graph, node, target, host.allows_tf32, HasBackward(graph, node));
  work.work_seconds += LoopSeconds(graph, node, work.flops, target);
  const double overhead =
      target.call_seconds * (op != nullptr ? op->overhead : 1) + HandlingSeconds(graph, node);
  // Each gradient is a call, and a matmul's has a transpose too.
  return Total(graph, node, work, overhead,
               target.call_seconds * (op == nullptr || op->flops ? 2 : 1));
}

Cost EagerBackend::PriceStridedRead(const Graph& graph, NodeId reader, const Type& operand) const {
  if (!Is(graph, reader, Trait::kCopiesStrided) || operand.is_contiguous()) return {};
  const double rows = operand.numel().Estimate() / std::max(operand.shape.back().Estimate(), 1.0);
  Cost cost{.bytes = kTrafficOfStridedCopy * operand.bytes()};
  cost.seconds = cost.work_seconds = MovingSeconds(cost.bytes, target) + rows * target.row_seconds;
  return cost;
}

}  // namespace graphopt
