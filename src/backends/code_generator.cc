#include <cmath>

#include "analysis/node_call.h"
#include "backends/backend.h"

namespace graphopt {
namespace {

// What is left of a call's overhead, and of its traffic, once it is part of a generated kernel.
constexpr double kOverhead = 0.15, kTraffic = 0.4;

// The elements of a generated loop's step. A row that ends within one takes a masked step, which
// is as slow as starting several loops.
constexpr double kLanes = 16, kLoopsPerMaskedStep = 4;

}  // namespace

CodeGenerator::CodeGenerator(const Target& machine, Host around)
    : Backend(machine, around,
              {.fuses_pointwise = true,
               .picks_layouts = true,
               .removes_copies = true,
               .needs_separate_writes = true}),
      libraries_(machine, around) {}

Cost CodeGenerator::Price(const Graph& graph, NodeId node) const {
  if (!graph[node].is_call()) return {};
  if (const std::optional<Cost> view = PriceView(graph, node, kOverhead, kTraffic)) return *view;
  if (graph[node].call == nullptr || graph[node].call->op->flops) {
    Cost cost = libraries_.Price(graph, node);
    // Generated code makes a view for each operand of a concat.
    if (Is(graph, node, Trait::kConcat))
      cost.seconds += graph.num_operands(node) * kItemsPerResult * target.item_seconds;
    return cost;
  }
  Cost work = MeasureWork(graph, node, target, host.allows_tf32, HasBackward(graph, node));
  work.work_seconds *= kTraffic;
  const double overhead = target.call_seconds * kOverhead + HandlingSeconds(graph, node);
  return Total(graph, node, work, overhead, overhead);
}

Cost CodeGenerator::PriceRaggedRows(const Graph& graph, NodeId node) const {
  if (std::fmod(RowLength(graph, node), kLanes) == 0) return {};
  const double seconds = kLoopsPerMaskedStep * LoopSeconds(graph, node, 0, target);
  return {.seconds = seconds, .work_seconds = seconds};
}

// Of NVIDIA's GPUs, those that multiply FP8 have e4m3fn, and none has a format of AMD's.
std::optional<std::string> CodeGenerator::WhyNoGpuCast(DType format) const {
  if (target.name.starts_with("gfx") || format == DType::kFloat8E5M2 ||
      (format == DType::kFloat8E4M3Fn && target.multiplies_fp8))
    return std::nullopt;
  return fmt::format("Triton has no {} on {}", Name(format), target.name);
}

}  // namespace graphopt
