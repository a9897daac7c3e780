// Runs independent calls of one kind as a single call.
//
//   before:  a = linear(x, w1)        after:  w = cat([w1, w2], 0)
//            b = linear(x, w2)                y = linear(x, w)
//                                             a, b = unbind(reshape(y, ...), 1)
//
// There is one engine, and a rule for each op in the op table. Each pass selects a family of ops,
// and neighbours in a pipeline run together, so that profit is judged for whole chains.
//
// Legal:    siblings share a full signature (signature.h) and do not depend on each other, by data
//           or by effects (agenda.h). A result that is written or returned is copied out.
// Pays:     by the cost model, once the stacks and unbinds inside a chain have cancelled
//           (choice.h). After autograd, peak memory is bounded too (memory.h).
// Numerics: reassociating; bit-exact for detach and views.
// Cost:     O(E + N log N).
#pragma once

#include "rewrite/pass.h"

namespace graphopt {

std::vector<Pass> MakeBatchPasses();

}  // namespace graphopt
