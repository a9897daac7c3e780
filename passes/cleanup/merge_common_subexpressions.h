// Computes equal calls once.
//
//   before:  a = cat([s, u], 1)        after:  a = cat([s, u], 1)
//            b = cat([s, u], 1)                y = add(a, a)
//            y = add(a, b)
//
// Legal:    the op has no effects, no operand is written after the first call, neither result is
//           written, and they do not both reach the caller.
// Pays:     one call fewer.
// Numerics: bit-exact; gradients may be summed in another order.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeMergeCommonSubexpressions();

}  // namespace graphopt
