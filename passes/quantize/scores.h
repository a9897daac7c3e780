// What the forward shows of the values on either side of a softmax.
#pragma once

#include <optional>

#include "ir/graph.h"

namespace graphopt {

// Values that may hold a mask's huge finite constant, beside which the rest of a row would round to
// zero: those made from such a constant, and all scores, since their mask may be an input.
SideTable<ValueId, bool> FindMasked(const Graph& forward);

// The axis along which the value adds up to one, if it is a softmax's result.
std::optional<int> AxisOfProbabilities(const Graph& forward, ValueId value);

}  // namespace graphopt
