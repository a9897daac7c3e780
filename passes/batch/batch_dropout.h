// Draws the masks of sibling dropouts in one call.
//
//   before:  a = dropout(x, p)        after:  u, v = unbind(dropout(ones([2, ...]), p), 0)
//            b = dropout(y, p)                a = mul(x, u)
//                                             b = mul(y, v)
//
// Checkpointing runs a module with and without gradients, and counts on one seed giving both runs
// the same masks. So this pass comes first and only once, and looks at nothing that differs between
// their graphs: not at grad mode, gradients, strides, costs or the tuning table, nor at which sizes
// are symbolic. The products are ordinary pointwise ops, which the engine batches or not.
//
// Legal:    siblings agree in rate, dtype and device, and in how many dropouts their operands have
//           been through. No unknown op, which might set the seed, stands between them.
// Pays:     for four or more that are small enough for their time to be overhead.
// Numerics: resampling.
// Cost:     linear.
#pragma once

#include <map>
#include <string_view>

#include "pass/pass.h"

namespace graphopt {

inline constexpr std::string_view kBatchDropout = "batch_dropout";

// The dropouts whose masks depend on whether a symbolic size is small, by name, each with the most
// elements that count as small. A host that compiles a module for several sizes guards on these.
std::map<std::string_view, int64_t> FindSizeBounds(const Module& module, const Settings& settings);

Pass MakeBatchDropout();

}  // namespace graphopt
