#include "passes/batch/memory.h"

#include <algorithm>

#include "analysis/liveness.h"
#include "analysis/node_call.h"

namespace graphopt {
namespace {

// Less than this is lost among an allocator's own reserves.
constexpr double kFreeBytes = 64 << 10;

// Operands that lie in separate buffers have to be stacked.
double BytesCopiedFor(const Graph& graph, absl::Span<const NodeId> group, Liveness& liveness) {
  const uint32_t count =
      std::min(graph.num_operands(group.front()), graph.num_operands(group.back()));
  double bytes = 0;
  for (const NodeId id : group) {
    if (ViewedOperand(graph, id)) continue;
    const NodeId other = id == group.front() ? group.back() : group.front();
    for (uint32_t i = 0; i < std::min(count, graph.num_operands(id)); ++i) {
      if (liveness.BaseOf(graph.operand(other, i)) != liveness.BaseOf(graph.operand(id, i)))
        bytes += graph.type(graph.operand(id, i)).bytes();
    }
  }
  return bytes;
}

}  // namespace

MemoryBound::MemoryBound(const Graph& graph, const Dependences& dependences)
    : graph_(graph), dependences_(dependences), before_(Simulate({})) {}

double MemoryBound::Allowance(double share) const {
  return std::max(kFreeBytes, share * before_.keeping);
}

double MemoryBound::Growth(const Groups& groups) const {
  const Peaks after = Simulate(groups);
  return std::max({0.0, after.keeping - before_.keeping, after.freeing - before_.freeing});
}

MemoryBound::Peaks MemoryBound::Simulate(const Groups& groups) const {
  Liveness liveness(graph_, {dependences_.OrderWithAdjacent(groups), groups});
  const auto peak = [&](Liveness::Inputs inputs) {
    std::vector<double> live = liveness.LiveBytes(inputs);
    for (const absl::Span<const NodeId> group : groups)
      live[liveness.StepOf(group.front())] += BytesCopiedFor(graph_, group, liveness);
    return std::ranges::max(live);
  };
  return {peak(Liveness::Inputs::kKeptByCaller), peak(Liveness::Inputs::kFreedAfterLastUse)};
}

}  // namespace graphopt
