// Multiplies the operands of a large linear in FP8, for inference.
//
//   before:  y = linear(x, w, b)      after:  xq, xs = quantize(x)
//                                             wq, ws = quantize(w)
//                                             y = _scaled_mm(xq, wq.T, xs, ws.T, b)
//
// Both are e4m3fn with a scale for each row, so no sample depends on another. The weight's cast is
// pure, and a host that folds does it once. Linears of one input share its cast after `cleanup`.
//
// Legal:    the target multiplies FP8, both of the weight's sizes are multiples of 16, and no
//           gradient passes. A row that holds an infinity comes out as NaN.
// Pays:     for a weight of `size_in_mb` or more. One that is cast at every call also needs enough
//           rows of input to make up for that. On a GPU without a code generator, the product
//           must also make up for the seven launches of the input's cast.
// Numerics: lossy.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeFp8Linear();

}  // namespace graphopt
