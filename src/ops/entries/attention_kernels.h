// The evaluator's kernels for attention and its backward.
#pragma once

#include <limits>

#include "ops/op_table.h"

namespace graphopt {

inline constexpr double kMaskedScore = -std::numeric_limits<double>::infinity();

// A second result gets each row's logsumexp.
void AttentionKernel(const Evaluation& call, absl::Span<Tensor> results);
// A fourth result gets the mask's gradient.
void AttentionBackwardKernel(const Evaluation& call, absl::Span<Tensor> results);

}  // namespace graphopt
