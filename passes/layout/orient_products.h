// Hands a CPU's matrix library its factors the way that it reads them fastest.
//
//   before:  y = linear(x, w)          after:  t = clone(permute(w, [1, 0]))
//                                              y = linear(x, permute(t, [1, 0]))
//
//   before:  y = bmm(x, column)        after:  y = bmm(row, permute(x, [0, 2, 1])), reshaped
//
// Legal:    always. The first needs a frozen weight, whose copy the host makes once
//           (`assume_folding`).
// Pays:     in float32 on stock kernels. Small products run 1.3 to 3 times as fast with a row-major
//           right factor, and 2 to 4 times with a row for a column. The backward would lose that.
// Numerics: reassociating.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeOrientProducts();

}  // namespace graphopt
