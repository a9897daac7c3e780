// Finds the packs by trying: it batches a copy of the graph as if concatenating weights were free.
#pragma once

#include "rewrite/pass.h"

namespace graphopt {

struct Pack {
  std::vector<NodeId> members;
  Shape shape;      // The one in which the batched graph reads it.
  NodeId declared;  // The placeholder that asked for it, if any.
};

bool GetsSparseGradient(const Graph& graph, ValueId weight);

std::vector<Pack> PlanPacks(PassContext& context);

}  // namespace graphopt
