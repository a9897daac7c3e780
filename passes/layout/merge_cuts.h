// Takes many pieces of one tensor in one call, as the backward of a stack of weights does.
//
//   before:  a = select(g, 0, 0)        after:  a, b, c, d = unbind(g, 0)
//            b = select(g, 0, 1) ...
//
// A piece that is only cut further along the same axis is seen through. So a split of a split is
// one split, and a split whose pieces are squeezed is an unbind.
//
// Legal:    the pieces do not overlap. Autograd forbids writes to such views, so none that it may
//           track is written or returned.
// Pays:     a call for each piece. Under a code generator they are free anyway.
// Numerics: bit-exact.
// Cost:     linear, but for sorting the pieces.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeMergeCuts();

}  // namespace graphopt
