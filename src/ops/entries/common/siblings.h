// What batch rules have in common: giving an operand the siblings' axis.
#pragma once

#include <string_view>

#include "ops/op.h"

namespace graphopt {

// `shape` behind an axis that counts the siblings.
Shape StackedShape(const Siblings& siblings, Shape shape);

// The operands stacked, with axes of length one after the first, so that they broadcast against
// stacked tensors that had `rank` axes each.
Arg StackedToRank(Builder& builder, const Siblings& siblings, std::string_view name, int rank);

// The same, but a shared operand is left to broadcast.
Arg SharedOrStacked(Builder& builder, const Siblings& siblings, std::string_view name, int rank);

// The batch rule of an op that works along given axes of its one tensor: the same op on the stack.
Arg BatchAlongAxes(Builder& builder, const Siblings& siblings);

}  // namespace graphopt
