// Joins, and hands back, the vectors of all batched groups at once.
//
//   before:  a = cat([b1, b2])        after:  all = cat([b1, b2, g1, g2])
//            g = cat([g1, g2])                a, g = split(all, [...])
//
// The same goes for the splits that feed one `_foreach_copy_`.
//
// Legal:    the vectors are inputs that nothing has yet written, and agree in dtype, device, mode
//           and the outputs that send them gradients.
// Pays:     by the cost model. Biases and statistics are small, so a call costs more than a copy.
// Numerics: bit-exact.
// Cost:     linear.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeMergeVectors();

}  // namespace graphopt
