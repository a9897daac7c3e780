// Which weights stay as they are until the backward, so that values can be recomputed from them.
//
// Those of the layers that the backward passes through do. A teacher's or a generator's, which
// only the forward reads, may well be updated first, and a fused optimizer does not tell autograd.
#pragma once

#include "passes/budget/step.h"

namespace graphopt {

// By buffer of the forward.
std::vector<bool> FindSteadyWeights(const Module& module, TrainingStep& step);

}  // namespace graphopt
