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

// A norm's backward on its input less the mean, and a mean of zero. Rounding the input itself would
// drown its deviations if the mean were large. In `mean_shape` the mean broadcasts to the input.
Arg WithCenteredInput(Builder& builder, const Invocation& call, std::string_view mean,
                      const Shape& mean_shape);

// Turns a lane's elements into (x - mean) * inverse_deviation.
void Standardize(Elements& lane, double mean, double inverse_deviation);

// Turns the gradient of a standardized lane into that of the lane that the statistics came from.
void UnstandardizeGradient(Elements& grad, const Elements& standardized, double inverse_deviation);
// The same as a formula, for lanes along `axes`.
Term UnstandardizedGradient(const Term& grad, const Term& standardized,
                            const Term& inverse_deviation, const std::vector<int>& axes);

}  // namespace graphopt
