// What layer norm and batch norm share. They differ in their lanes, and in the axes that their
// weights span.
#pragma once

#include "ops/entries/common/lanes.h"
#include "ops/op.h"

namespace graphopt {

// Fails unless the input is floating, and each of `names` that is given has the shape `shape`.
void CheckNormOperands(const Invocation& call, std::initializer_list<const char*> names,
                       const Shape& shape);

// Of the mean and the inverse deviation that are kept for the backward.
DType StatisticsDType(const Invocation& call);

// Turns a lane's elements into (x - mean) * inverse_deviation.
void Standardize(Elements& lane, double mean, double inverse_deviation);

// Turns the gradient of a standardized lane into that of the lane that the statistics came from.
void UnstandardizeGradient(Elements& grad, const Elements& standardized, double inverse_deviation);

}  // namespace graphopt
