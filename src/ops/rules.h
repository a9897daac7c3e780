// PyTorch's conventions that many ops share: type promotion, broadcasting, and where in memory a
// fresh result's elements go.
#pragma once

#include <absl/types/span.h>

#include <vector>

#include "ops/invocation.h"

namespace graphopt {

// torch.promote_types.
DType PromoteTypes(DType a, DType b);

// torch.finfo(dtype).max, for a float of 16 bits or more.
double LargestFinite(DType dtype);

// torch.result_type of tensors and numbers; None is skipped. A 0-d tensor counts only if its
// category is above that of the tensors with axes, and a number only if it is above all tensors'.
DType ResultType(const Scope& scope, absl::Span<const Arg> operands);

// Fails if the shapes surely conflict. A symbolic size is taken to equal a constant other than one
// that it meets, but two different symbolic sizes are Undecided: either might be one.
Shape Broadcast(const Shape& a, const Shape& b);

// Fails if `from` surely cannot be expanded to `to`.
void CheckExpands(const Shape& from, const Shape& to);

// The strides that PyTorch gives an elementwise result of `shape`: dense, with its axes in the
// order that the operands suggest, the first operand's say counting most.
Shape ElementwiseStrides(const Shape& shape, absl::Span<const Type* const> operands);

// The strides of a copy in `preserve_format`, as from clone and empty_like.
Shape PreservedStrides(const Type& source);

// For a shape of rank 4 or 5.
Shape ChannelsLastStrides(const Shape& shape);

// Whether Tensor.suggest_memory_format says channels_last or channels_last_3d. Unlike a test of
// contiguity it tolerates gaps, and reads the strides of axes of length one.
bool SuggestsChannelsLast(const Type& type);

// The strides of a result of `shape` in the memory format that `source` suggests.
Shape SuggestedStrides(const Shape& shape, const Type& source);

}  // namespace graphopt
