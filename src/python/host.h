// PyTorch's tensors and threads, reached through C interfaces so that nothing links to it.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "graphopt/region_types.h"
#include "python/thread_pool.h"

namespace graphopt {

class TorchHost {
 public:
  // Takes `Tensor.__dlpack_c_exchange_api__`, and the address of `torch_parallel_for`.
  TorchHost(const nanobind::capsule& exchange, uintptr_t parallel_for);

  // They are valid while the tensors live and keep their shapes.
  TensorView ViewOf(nanobind::handle tensor) const;
  std::vector<TensorView> ViewsOf(nanobind::handle tensors) const;
  ThreadPool Pool(int threads) const { return TorchThreadPool(parallel_for_, threads); }

 private:
  int (*describe_)(void* tensor, void* description);
  uintptr_t parallel_for_;
};

}  // namespace graphopt
