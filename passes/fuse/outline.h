// Copies a candidate's calls into a graph of their own.
#pragma once

#include "passes/fuse/rows.h"

namespace graphopt {

struct Outlined {
  Module body;
  Values operands, results;      // In the outer graph.
  std::vector<NodeId> replaced;  // Nothing else reads them.
};

Outlined Outline(Unit& unit, Regions& regions, const Candidate& candidate);

}  // namespace graphopt
