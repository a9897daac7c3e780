// PyTorch's tensors and threads, reached through C interfaces so that nothing links to it.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "graphopt/region_types.h"

namespace graphopt {

class TorchHost {
 public:
  // Takes `Tensor.__dlpack_c_exchange_api__`, and the address of `torch_parallel_for`.
  TorchHost(const nanobind::capsule& exchange, uintptr_t parallel_for);

  // They are valid while the tensors live and keep their shapes.
  TensorView ViewOf(nanobind::handle tensor) const;
  std::vector<TensorView> ViewsOf(nanobind::handle tensors) const;
  ThreadPool Pool(int threads) const;

 private:
  int (*describe_)(void* tensor, void* description);
  int (*parallel_for_)(int64_t begin, int64_t end, int64_t grain,
                       void (*work)(int64_t, int64_t, void*), void* context);
};

}  // namespace graphopt
