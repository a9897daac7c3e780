// Turns a matrix product that memory limits, not arithmetic, into a multiply and a sum.
//
//   before:  y = mm(a, b)             after:  p = mul(unsqueeze(a, 2), b)
//                                             y = sum(p, [1])
//
// A product is memory-bound if one of its three sizes is 1, or if it is very tall and two of its
// sizes are small. It covers mm, bmm, addmm and baddbmm.
//
// Legal:    outside autocast. 16-bit operands are widened, so that they accumulate in fp32.
// Pays:     when a code generator fuses the two with their neighbours (`assume_fusion`); on stock
//           kernels by the cost model, which favours large batches of small products with long
//           rows.
// Numerics: reassociating.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeDecomposeMatmul();

// Whether the pass takes a product of these factors, cost aside.
bool IsMemoryBound(const Type& left, const Type& right, const PassContext& context);

}  // namespace graphopt
