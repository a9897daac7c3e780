// Adds up many terms in one reduction.
//
//   before:  y = add(add(add(a, b), c), d)      after:  y = sum(stack([a, b, c, d]), 0)
//
// Legal:    the terms are floats of one type, which nothing writes, and nothing else reads a
//           partial sum. A first term of zero is left out. A reduction starts from +0, so some
//           term must be known not to be -0, unless only products and sums read the result.
// Pays:     by the cost model: above all where the terms are a batched call's, and the stack goes.
// Numerics: reassociating.
// Cost:     linear.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeMergeSums();

}  // namespace graphopt
