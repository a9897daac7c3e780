#include "target/target.h"

#include <algorithm>
#include <array>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

// docs/passes.md says where each figure comes from.
constexpr auto kTargets = std::to_array<Target>({
    {.name = "cpu",
     .summary = "one core of a server CPU",
     .call_seconds = 3e-6,
     .view_seconds = 1.5e-6,
     .item_seconds = 0.5e-6,
     .cache_bytes = 4 << 20,
     .cache_bytes_per_second = 30e9,
     .memory_bytes_per_second = 5e9,
     .flops_per_second = 50e9,
     .row_seconds = 5e-9,
     .matrix_seconds = 50e-9,
     .plain_loop_terms = 400,
     .plain_term_seconds = 1e-9,
     .tall_rows = 1024,
     .narrow_columns = 8},
    {.name = "sm_90",
     .summary = "an NVIDIA H100",
     .call_seconds = 8e-6,
     .view_seconds = 1.5e-6,
     .item_seconds = 0.5e-6,
     .cache_bytes = 50 << 20,
     .cache_bytes_per_second = 5500e9,
     .memory_bytes_per_second = 3350e9,
     .flops_per_second = 989e12,
     .tall_rows = 10240,
     .narrow_columns = 31},
});

}  // namespace

absl::Span<const Target> BuiltInTargets() { return kTargets; }

const Target& FindTarget(std::string_view name, const Module& module) {
  if (name == "auto") {
    name = "cpu";
    const Graph& graph = module.graph;
    for (NodeId id = graph.first(); graph[id].kind() == NodeKind::kPlaceholder;
         id = graph.next(id)) {
      if (graph.type(graph.result(id)).device.starts_with("cuda")) name = "sm_90";
    }
  }
  std::vector<std::string_view> names;
  std::ranges::transform(kTargets, std::back_inserter(names), &Target::name);
  return kTargets[ParseChoice("target", name, names)];
}

Cost& Cost::operator+=(const Cost& other) {
  calls += other.calls;
  bytes += other.bytes;
  flops += other.flops;
  seconds += other.seconds;
  return *this;
}

Cost EstimateCost(const Graph& graph, NodeId node, const Target& target) {
  if (!graph[node].is_call()) return {};
  const uint32_t tensors = graph.num_operands(node) + graph.num_results(node);
  const double handling = target.item_seconds * std::max(0.0, tensors - 2.0);
  if (ViewedOperand(graph, node) && EffectsOf(graph, node).writes.empty()) {
    return {.calls = 1, .seconds = target.view_seconds + handling};
  }

  Cost cost{.calls = 1};
  const auto touch = [&](ValueId value) {
    const Type& type = graph.type(value);
    cost.bytes += type.bytes();
    cost.flops = std::max(cost.flops, type.bytes() / ByteWidth(type.dtype));
  };
  std::ranges::for_each(graph.operands(node), touch);
  std::ranges::for_each(graph.results(node), touch);
  const Call* call = graph[node].call;
  try {
    if (call != nullptr && call->op->flops && graph.num_results(node) > 0) {
      cost.flops = call->op->flops(NodeCall(graph, node), graph.type(graph.result(node)));
    }
  } catch (const Undecided&) {
    cost.flops = 0;  // An operand's type is unknown.
  }
  // Only what fits moves at the cache's rate, so one large call costs more than its parts would.
  const double cached = std::min(cost.bytes, target.cache_bytes);
  cost.seconds = target.call_seconds + handling + cached / target.cache_bytes_per_second +
                 (cost.bytes - cached) / target.memory_bytes_per_second +
                 cost.flops / target.flops_per_second;
  return cost;
}

Cost EstimateCost(const Module& module, const Target& target) {
  Cost total;
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) total += EstimateCost(*graph, id, target);
  }
  return total;
}

}  // namespace graphopt
