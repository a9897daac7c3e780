#pragma once

#include "target/target.h"

namespace graphopt {

// What `reader` loses if one of its operands has the type `operand`, where it was contiguous.
Cost EstimateStridedRead(const Graph& graph, NodeId reader, const Type& operand,
                         const Target& target);

}  // namespace graphopt
