// Builds the backward by running the derivative rule of each call on a tape, from last to first.
//
// Each value of the forward that a rule reads is saved. An elementwise call on such values alone,
// like the cosine in a sine's rule, joins the forward, so that `recompute_saved` has the choice.
#pragma once

#include <vector>

#include "passes/autodiff/functional_trace.h"

namespace graphopt {

// Also finishes the forward, which now returns `results` and what it saves.
Backward SweepInReverse(PassContext& context, Tape& forward,
                        const std::vector<TracedResult>& results);

}  // namespace graphopt
