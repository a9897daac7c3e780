// Turns a multiply that broadcasts, and the sum that follows it, into a matrix product.
//
//   before:  terms = mul(gates[b, t, e, 1], experts[b, 1, e, d])      after:  y = bmm(gates,
//   experts)
//            y = sum(terms, 2)
//
// Legal:    both factors are float32 or float64, span the summed axes, and are not written between
//           the two calls. Not under autocast, nor off a CPU, where a product may have fewer bits.
// Pays:     by the cost model. The terms are never stored.
// Numerics: reassociating.
// Cost:     constant.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeContractProducts();

}  // namespace graphopt
