// Runs a region, the body of a call that `fuse_tiles` made, on the CPU: docs/regions.md.
#pragma once

#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include <memory>
#include <string_view>

#include "graphopt/export.h"
#include "graphopt/region_types.h"

namespace graphopt {

// It is immutable, so threads may share it. Results and gradients are the caller's memory, and must
// overlap nothing else.
class GRAPHOPT_EXPORT Region {
 public:
  // Takes a graph in the text form, whose one symbol is the number of rows.
  static absl::StatusOr<Region> Compile(std::string_view body);

  absl::Status Forward(absl::Span<const TensorView> operands, absl::Span<const TensorView> results,
                       const ThreadPool& pool = {}) const;

  // It computes the forward again. A gradient without data is zero, or is not wanted.
  absl::Status Backward(absl::Span<const TensorView> operands,
                        absl::Span<const TensorView> result_gradients,
                        absl::Span<const TensorView> operand_gradients,
                        const ThreadPool& pool = {}) const;

 private:
  Region() = default;

  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace graphopt
