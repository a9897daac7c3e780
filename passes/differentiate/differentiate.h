// Turns a graph into a training program: a forward, and the backward that autograd would run.
//
//   before:  y = exp(x)          after:  forward:   y = exp(x), and y is saved
//                                        backward:  dx = mul(dy, y)
//
// The forward is traced again without writes, autocast or composites (functional_trace.h), and its
// calls' derivative rules then run from last to first (reverse_sweep.h).
//
// Legal:    if each op between an input that requires a gradient and a result has a rule. Anything
//           else is an error that names the node, since there is no graph to fall back on.
// Numerics: reassociating, as lowering is.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeDifferentiate();

}  // namespace graphopt
