// Finds the calls whose operands may not be as their types say, and marks them as having types that
// are only recorded. Passes then draw no conclusions from those types.
#pragma once

#include "ir/graph.h"

namespace graphopt {

void MarkDoubtfulTypes(Graph& graph);

}  // namespace graphopt
