// Runs chains of calls one chunk of rows after another, in both graphs of a pair.
//
//   before:  z = mm(h, w)          after:  h0, h1 = split(h)
//            y = amax(z, 1)                y0 = amax(mm(h0, w), 1)
//                                          y1 = amax(mm(h1, w), 1)
//                                          y = cat([y0, y1])
//
// What the chain saves it saves in chunks, each of which may then be kept or recomputed. A sum over
// the rows, such as a weight's gradient, adds up chunk by chunk, in 32 bits or more.
#pragma once

#include "rewrite/pass.h"

namespace graphopt {

// For the activations of over `limit` bytes.
void RunInChunks(PassContext& context, double limit);

}  // namespace graphopt
