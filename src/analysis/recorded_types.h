// Finds the calls whose operands may not be as their types say, and marks them as having types that
// are only recorded. Passes then draw no conclusions from those types.
#pragma once

#include "analysis/typer.h"

namespace graphopt {

void MarkUnreliableTypes(Graph& graph);
// After writes have been removed, marks only the calls that are still unreliable.
void ReviewUnreliableTypes(Graph& graph, Typer& typer);

}  // namespace graphopt
