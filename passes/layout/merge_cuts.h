// Takes many pieces of one tensor in one call, as the backward of a stack of weights does.
//
//   before:  a = select(g, 0, 0)        after:  a, b, c, d = unbind(g, 0)
//            b = select(g, 0, 1) ...
//
// Legal:    the pieces do not overlap. Autograd forbids writes to such views, so none that requires
//           a gradient is written or returned.
// Pays:     a call for each piece. Under a code generator they are free anyway.
// Numerics: bit-exact.
// Cost:     linear, but for sorting the pieces.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeMergeCuts();

}  // namespace graphopt
