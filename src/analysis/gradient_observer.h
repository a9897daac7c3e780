// Finds the custom op whose backward gets a value's gradient as it is, and so sees its layout.
#pragma once

#include "ir/graph.h"

namespace graphopt {

// Views, copies and additions.
bool HandsGradientOn(const Graph& graph, NodeId id);

// None if a kernel or a sum makes a new gradient on the way. PyTorch's own ops take any layout.
NodeId GradientObserver(const Graph& graph, ValueId value);

}  // namespace graphopt
