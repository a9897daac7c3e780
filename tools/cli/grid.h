// A grid of shapes: each combination of the sizes that `--grid` gives to a graph's symbols.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt::cli {

using Point = std::map<std::string, int64_t>;

// Those of its inputs, by name.
std::map<std::string, Symbol> SymbolsOf(const Graph& graph);

// Takes `SYMBOL=A,B,C` for each axis, and throws Invalid. Without axes there is one empty point.
std::vector<Point> ParseGrid(const std::vector<std::string>& axes);

// A copy in which those symbols are constants. Throws Invalid if the graph cannot take the sizes.
Module AtPoint(Module module, const Point& point, const OpTable& ops);

// "m=8, n=32"
std::string ToString(const Point& point);

}  // namespace graphopt::cli
