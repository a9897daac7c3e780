// Removes calls whose results nothing uses.
//
// Legal:    the op is known, has no effects, and cannot raise on bad data. A random op stays, so
//           that later ones draw the same numbers.
// Pays:     always.
// Numerics: bit-exact.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeRemoveDeadCode();

}  // namespace graphopt
