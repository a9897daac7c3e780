// Finds groups of independent siblings, by agenda scheduling.
//
// Kahn's algorithm runs everything that has no siblings first, and parks the rest by signature as
// it becomes ready. When only parked nodes are left, one signature's are released together. Nodes
// that are ready together are independent, and any subset of the groups can be batched without a
// cycle. Grouping by depth gives neither.
#pragma once

#include <vector>

#include "analysis/dependences.h"
#include "passes/batch/signature.h"

namespace graphopt {

struct Group {
  // In the order of the tensors that they read, so that those merge into a view.
  std::vector<NodeId> members;
  // Groups that feed each other share a chain, named by its first group.
  size_t chain;
};

struct Agenda {
  std::vector<Group> groups;       // Producers first.
  std::vector<NodeId> singletons;  // Those that have siblings, and were released alone.
};

Agenda FindGroups(const Graph& graph, const Dependences& dependences, Signatures& signatures);

}  // namespace graphopt
