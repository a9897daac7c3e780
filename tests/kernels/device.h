// What the test and the benchmark of the CUDA kernels share. Any error ends the process.
#pragma once

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#include "graphopt/casts_cuda.h"

namespace graphopt::fp8::cuda {

inline void Check(const char* fault) {
  if (fault == nullptr) return;
  fprintf(stderr, "error: %s\n", fault);
  exit(2);
}

inline void Check(cudaError_t error) {
  Check(error == cudaSuccess ? nullptr : cudaGetErrorString(error));
}

inline cudaStream_t OpenStream() {
  if (!SupportsDevice()) Check("this needs a GPU of sm_89 or later, and its driver");
  cudaStream_t stream;
  Check(cudaStreamCreate(&stream));
  return stream;
}

class DeviceMemory {
 public:
  explicit DeviceMemory(size_t bytes) { Check(cudaMalloc(&data_, bytes)); }
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() { Check(cudaFree(data_)); }

  uint8_t* data() const { return data_; }

 private:
  uint8_t* data_ = nullptr;
};

}  // namespace graphopt::fp8::cuda
