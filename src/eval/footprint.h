// The evaluator's memory, foreseen from the types so that a run too large is refused before it
// starts.
#pragma once

#include "eval/sizes.h"
#include "ir/module.h"

namespace graphopt {

// The most bytes that the module's tensors take at once. A kernel's scratch copies come on top.
double PeakEvaluatorBytes(const Module& module, const SizeBinding& sizes);

}  // namespace graphopt
