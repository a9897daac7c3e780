// Stores the boolean masks that a training program saves as bits.
//
//   before:  forward saves m: bool[n, 64]       after:  forward saves pack(m): uint8[n, 8]
//
// An axis is cut into eight runs, and bit k of a byte comes from run k, so both directions work on
// whole rows.
//
// Legal:    the mask is not written later.
// Pays:     in memory, if no input or result keeps the mask alive.
// Numerics: bit-exact.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakePackMasks();

}  // namespace graphopt
