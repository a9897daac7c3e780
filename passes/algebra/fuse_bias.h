#pragma once

#include "ir/graph.h"

namespace graphopt {

// A matmul that waits for what is added to it keeps its factors alive in place of its result. For
// the gradient of a tied embedding, one of those is as large as the logits.
bool WaitingHoldsMore(const Graph& graph, NodeId matmul, ValueId addend);

}  // namespace graphopt
