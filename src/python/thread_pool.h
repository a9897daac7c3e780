// The threads that PyTorch's own ops run on.
#pragma once

#include <cstdint>

#include "graphopt/region_types.h"

namespace graphopt {

// Takes the address of `torch_parallel_for`, a C function, so that nothing links to PyTorch.
ThreadPool TorchThreadPool(uintptr_t parallel_for, int threads);

}  // namespace graphopt
