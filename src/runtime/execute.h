// Runs a schedule on each tile of rows.
#pragma once

#include <absl/types/span.h>

#include "graphopt/region_types.h"
#include "runtime/schedule.h"

namespace graphopt::tiles {

// By a slot's role. They must have the shapes that the schedule was made for.
using Tensors = std::array<absl::Span<const TensorView>, Slot::kRoles>;

struct Executor {
  const Kernels& kernels;
  const ThreadPool& pool;

  void Run(const Schedule& schedule, const Tensors& tensors, int64_t rows) const;
};

// How many of `threads` it pays to wake.
int CountParts(const Schedule& schedule, double rows, int threads);

}  // namespace graphopt::tiles
