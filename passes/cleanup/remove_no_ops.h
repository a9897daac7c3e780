// Removes calls that return their operand's values: a cast to the same dtype, a dropout that is
// off, a reshape to the same shape, a clone.
//
// Legal:    nobody can tell the result from the operand, by a write, its strides, its gradient or,
//           at an output, its identity.
// Pays:     always.
// Numerics: bit-exact.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeRemoveNoOps();

}  // namespace graphopt
