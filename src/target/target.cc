#include "target/target.h"

#include <algorithm>
#include <array>

namespace graphopt {
namespace {

// docs/batching.md says where each figure comes from.
constexpr auto kTargets = std::to_array<Target>({
    {.name = "cpu",
     .summary = "one core of a server CPU",
     .call_seconds = 3e-6,
     .view_seconds = 2.8e-6,
     .item_seconds = 0.25e-6,
     .cache_bytes = 2 << 20,
     .cache_bytes_per_second = 50e9,
     .memory_bytes_per_second = 5e9,
     .flops_per_second = 60e9,
     .row_seconds = 5e-9,
     .matrix_seconds = 120e-9,
     .plain_loop_terms = 400,
     .plain_term_seconds = 1e-9,
     .tall_rows = 1024,
     .narrow_columns = 8},
    {.name = "sm_90",
     .summary = "an NVIDIA H100",
     .call_seconds = 8e-6,
     .view_seconds = 2.8e-6,
     .item_seconds = 0.25e-6,
     .cache_bytes = 50 << 20,
     .cache_bytes_per_second = 5500e9,
     .memory_bytes_per_second = 3350e9,
     .flops_per_second = 989e12,
     .tall_rows = 10240,
     .narrow_columns = 31,
     .multiplies_fp8 = true},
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

}  // namespace graphopt
