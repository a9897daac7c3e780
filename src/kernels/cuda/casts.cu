// The public entry points, which launch the plan's kernels on a stream.
#include <cuda_runtime.h>

#include "graphopt/casts_cuda.h"
#include "kernels/cuda/plan.h"

namespace graphopt::fp8::cuda {
namespace {

constexpr int kThreadsPerGroup = 128;

template <class Kernel>
__global__ __launch_bounds__(kThreadsPerGroup) void RunThreads(
    int64_t threads, const __grid_constant__ Kernel kernel) {
  const int64_t thread = int64_t{blockIdx.x} * kThreadsPerGroup + threadIdx.x;
  if (thread < threads) kernel(thread);
}

// It queues nothing more after an error.
struct Stream {
  cudaStream_t stream;
  cudaError_t error = cudaSuccess;

  void Clear(void* memory, int64_t bytes) {
    if (error == cudaSuccess && bytes > 0) error = cudaMemsetAsync(memory, 0, bytes, stream);
  }

  template <class Kernel>
  void Launch(int64_t threads, Kernel kernel) {
    const int64_t groups = CeilDiv(threads, kThreadsPerGroup);
    if (groups > INT32_MAX) error = cudaErrorInvalidConfiguration;
    if (error != cudaSuccess || threads == 0) return;
    void* arguments[] = {&threads, &kernel};
    error = cudaLaunchKernel(RunThreads<Kernel>, dim3(groups), dim3(kThreadsPerGroup), arguments,
                             /*sharedMem=*/0, stream);
  }
};

const char* Queue(const Cast& cast, const Cast* by_rows, bool writes_wide, cudaStream_t stream) {
  Stream device{stream};
  if (const char* fault = RunOn(device, cast, by_rows, writes_wide)) return fault;
  return device.error == cudaSuccess ? nullptr : cudaGetErrorString(device.error);
}

}  // namespace

const char* Quantize(const void* x, const Layout& layout, const Recipe& recipe,
                     const Output& output, cudaStream_t stream) {
  return Queue(Quantizing(x, layout, recipe, output), nullptr, /*writes_wide=*/false, stream);
}

const char* QuantizeBoth(const void* x, const Layout& layout, const Recipe& recipe,
                         const Output& by_rows, const Output& by_columns, cudaStream_t stream) {
  if (!recipe.has_blocks()) return "only MXFP8 has two directions";
  const Cast rows = Quantizing(x, layout, WithScaling(recipe, Scaling::kRowBlocks), by_rows);
  return Queue(Quantizing(x, layout, WithScaling(recipe, Scaling::kColumnBlocks), by_columns),
               &rows,
               /*writes_wide=*/false, stream);
}

const char* Dequantize(const uint8_t* codes, const void* scales, const Recipe& recipe, void* x,
                       const Layout& layout, cudaStream_t stream) {
  return Queue(Dequantizing(codes, scales, recipe, x, layout), nullptr, /*writes_wide=*/true,
               stream);
}

bool SupportsDevice() {
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, RunThreads<TurnMaximaIntoScales>) == cudaSuccess)
    return true;
  cudaGetLastError();  // Or the caller's next check would find it.
  return false;
}

}  // namespace graphopt::fp8::cuda
