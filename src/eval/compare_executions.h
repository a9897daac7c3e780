// Compares what two runs of the evaluator returned, wrote and raised.
#pragma once

#include "eval/check.h"
#include "eval/execution.h"

namespace graphopt {

// Strides included.
bool SameType(const Type& a, const Type& b);

// Values that differ no more than rounding alone moves them are reported as unchecked.
Comparison CompareExecutions(const ExecutionSetup& setup, const Execution& wanted,
                             const Execution& got, Numerics numerics, GradientLayouts layouts);

}  // namespace graphopt
