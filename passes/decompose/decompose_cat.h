// Turns a product with a concatenation into a sum of products, which spares the copy.
//
//   before:  x = cat([a, b], -1)        after:  u, v = split(w, [3, 5], 1)
//            y = linear(x, w, bias)             y = addmm(addmm(bias, a, u.T), b, v.T)
//
// It takes the `addmm` or `mm` that a linear lowers to. Where a training program saves the cat for
// the weight's gradient, it saves the pieces instead, or copies of those that are the caller's.
//
// Legal:    in 32 bits or more, since 16-bit partial sums would be rounded. The pieces have the
//           cat's dtype, and nobody writes to them later.
// Pays:     if the pieces are few and wide, and the result is narrow: each product copies that.
// Numerics: reassociating.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeDecomposeCat();

}  // namespace graphopt
