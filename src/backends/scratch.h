// What a kernel allocates while it runs, beyond its results.
#pragma once

#include "backends/backend.h"

namespace graphopt {

double ScratchBytes(const Backend& backend, const Graph& graph, NodeId node);

}  // namespace graphopt
