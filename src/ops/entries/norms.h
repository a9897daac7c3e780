// What layer norm and batch norm share. They differ in their lanes, and in the axes that their
// weights span.
#pragma once

#include "ops/entries/lanes.h"
#include "ops/op.h"

namespace graphopt {

// Fails unless the input is floating, and each of `names` that is given has the shape `shape`.
void CheckNormOperands(const Invocation& call, std::initializer_list<const char*> names,
                       const Shape& shape);

// Of the mean and the inverse deviation that are kept for the backward.
DType StatisticsDType(const Invocation& call);

// The elements of an optional operand, or `count` times `otherwise`.
Elements ReadOr(const Evaluation& call, const char* name, int64_t count, double otherwise);

// Turns a lane's elements into (x - mean) * inverse_deviation.
void Standardize(Elements& lane, double mean, double inverse_deviation);

// Turns the gradient of a standardized lane into that of the lane that the statistics came from.
void UnstandardizeGradient(Elements& grad, const Elements& standardized, double inverse_deviation);

// Replaces the results that `output_mask` switches off with None.
Results MaskResults(const Invocation& call, Results results);

// A result that is None reaches a kernel as a 0-d tensor, which these gradients never are.
inline bool IsWanted(const Tensor& result) { return !result.shape.empty(); }
void WriteIfWanted(const Tensor& result, const Elements& elements);

}  // namespace graphopt
