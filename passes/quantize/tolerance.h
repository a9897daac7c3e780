// Which saved values the backward can take rounded.
//
// A value bears rounding if every parameter that it reaches does, by the op table: a factor, but
// not a divisor or an operand of an equality. Values recomputed from it are followed until they
// meet a gradient. From there on the backward is linear, so a small relative error stays small.
#pragma once

#include "ir/module.h"

namespace graphopt {

// For each of the backward's values, a node that needs it exact, or none.
SideTable<ValueId, NodeId> FindExactUses(const Backward& backward);

}  // namespace graphopt
