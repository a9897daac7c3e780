// Turns writes that nobody else can see into calls that return new tensors, which can be batched.
//
//   before:  h = linear(x, w)                    after:  h = linear(x, w)
//            y = relu_(h)                                y = relu(h)
//            out = zeros([n, 2, 4])                      out = stack([y, z], 1)
//            copy_(select(out, 1, 0), y)
//            copy_(select(out, 1, 1), z)
//
// Legal:    the graph made the storage, and no other view of it outlives the write. A buffer is
//           filled once all over, before anything reads it.
// Pays:     only through batching, so a tensor too large for that keeps its write.
// Numerics: bit-exact.
// Cost:     linear.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeRemoveWrites();

}  // namespace graphopt
