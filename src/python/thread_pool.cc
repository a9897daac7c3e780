#include "python/thread_pool.h"

#include <stdexcept>

namespace graphopt {
namespace {

using Part = std::function<void(int)>;
using ParallelFor = int(int64_t begin, int64_t end, int64_t grain,
                        void (*work)(int64_t, int64_t, void*), void* context);

void RunRange(int64_t begin, int64_t end, void* part) {
  for (int64_t i = begin; i < end; ++i) (*static_cast<Part*>(part))(static_cast<int>(i));
}

}  // namespace

ThreadPool TorchThreadPool(uintptr_t parallel_for, int threads) {
  return {threads,
          [run = reinterpret_cast<ParallelFor*>(parallel_for)](int parts, const Part& part) {
            if (run(0, parts, 1, RunRange, const_cast<Part*>(&part)) != 0)
              throw std::runtime_error("PyTorch's thread pool failed");
          }};
}

}  // namespace graphopt
