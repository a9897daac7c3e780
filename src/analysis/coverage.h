// How much of a graph the op table really covers.
#pragma once

#include <string>
#include <vector>

#include "analysis/typer.h"

namespace graphopt {

// What a type rule says of a call, if it gives the type of each result that is used. Else null.
const Typing* InferFully(const Graph& graph, NodeId id, Typer& typer);

// The target of each call that has inferred types, and that the evaluator still cannot run.
std::vector<std::string> ListUnevaluable(const Module& module, Typer& typer);

}  // namespace graphopt
