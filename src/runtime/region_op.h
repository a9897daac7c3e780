// The op `region(operands, body)`. Its body is a graph in the text form, so it needs no format of
// its own, and to everything but the runtime it is the calls that it holds. If its results may
// get separate backwards, `parameters` lists the operands that not all of them need depend on.
#pragma once

#include "ops/op_table.h"

namespace graphopt::tiles {

inline constexpr std::string_view kRegionOp = "graphopt.region";

void AddRegionOp(OpTable& table);

}  // namespace graphopt::tiles
