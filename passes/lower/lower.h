// Takes a graph from pre-grad to post-grad by breaking up composite ops.
//
//   before:  y = linear(x, w, b)
//   after:   t = permute(w, [1, 0])
//            y = addmm(b, x, t)
//
// Legal:    the op table gives each lowering, and the types must come out the same.
// Pays:     not by itself; it is the form that code generators take.
// Numerics: reassociating, since PyTorch may pick other kernels for the composite.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeLower();

}  // namespace graphopt
