// Saves the fewest bytes from which the backward can get its values with views and pointwise ops.
//
//   before:  forward saves a, b = silu(a) and c = permute(a)     after:  forward saves a
//            backward reads them                                         backward remakes b and c
//
// It is a minimum cut through the forward's cheap calls. Among equal cuts it takes the one that
// recomputes least.
//
// Legal:    nothing that is saved instead is written later. No input or result is saved that was
//           not saved before, since the caller may write to it before the backward.
// Pays:     in memory, and costs the calls that it repeats.
// Numerics: bit-exact.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeRecomputeSaved();

}  // namespace graphopt
