#include "passes/batch/memory.h"

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

// Less than this is lost among an allocator's own reserves.
constexpr double kFreeBytes = 64 << 10;

struct Block {
  ValueId owner;  // Of the storage that a value lies in.
  double bytes = 0;
  size_t last_use = 0;
};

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
  SideTable<NodeId, absl::Span<const NodeId>> group_of;
  for (const absl::Span<const NodeId> group : groups) {
    for (const NodeId member : group) group_of[member] = group;
  }
  // A group is one step, whose results share a block, and which may copy its operands.
  SideTable<ValueId, Block> blocks;
  std::vector<ValueId> owners;
  std::vector<double> made, copied;
  for (const NodeId id : dependences_.OrderWithAdjacent(groups)) {
    const absl::Span<const NodeId> group = group_of[id];
    const NodeId leader = group.empty() ? id : group.front();
    if (leader == id) {
      made.push_back(0);
      copied.push_back(0);
    }
    const ValueId viewed = ViewedOperand(graph_, id);
    for (uint32_t i = 0; i < graph_.num_operands(id); ++i) {
      const ValueId owner = blocks[graph_.operand(id, i)].owner;
      blocks[owner].last_use = made.size() - 1;
      if (group.empty() || viewed || i >= graph_.num_operands(group.back()) ||
          i >= graph_.num_operands(leader))
        continue;
      const ValueId other = graph_.operand(id == leader ? group.back() : leader, i);
      if (blocks[other].owner != owner) copied.back() += graph_.type(graph_.operand(id, i)).bytes();
    }
    for (const ValueId result : graph_.results(id)) {
      const ValueId owner = viewed         ? blocks[viewed].owner
                            : leader == id ? result
                                           : graph_.result(leader);
      blocks[result].owner = owner;
      if (viewed) continue;
      if (owner == result) owners.push_back(owner);
      blocks[owner].bytes += graph_.type(result).bytes();
      blocks[owner].last_use = made.size() - 1;
      if (graph_[id].is_call()) made.back() += graph_.type(result).bytes();
    }
  }
  std::vector<Peaks> freed(made.size());
  for (const ValueId owner : owners) {
    const Block& block = blocks[owner];
    if (graph_[graph_.producer(owner)].is_call()) freed[block.last_use].keeping += block.bytes;
    freed[block.last_use].freeing += block.bytes;
  }
  Peaks live, peaks;
  for (size_t step = 0; step < made.size(); ++step) {
    for (const auto view : {&Peaks::keeping, &Peaks::freeing}) {
      peaks.*view = std::max(peaks.*view, live.*view + made[step] + copied[step]);
      live.*view += made[step] - freed[step].*view;
    }
  }
  return peaks;
}

}  // namespace graphopt
