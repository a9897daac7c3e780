// Runs whole casts on the vector kernels. It cuts the matrix into tiles, shares them among threads,
// and copies a tile that is strided or ragged through a buffer, so every layout gives the same
// bits.
#pragma once

#include "graphopt/region_types.h"
#include "kernels/cpu/simd.h"

namespace graphopt::fp8 {

struct Executor {
  const Kernels* kernels;  // Null for the reference.
  ThreadPool pool;
  // A smaller result may well stay in the cache until it is read.
  int64_t min_streamed_bytes = 16 << 20;
  // Some 20 microseconds of work, which is several times what waking a pool's thread takes.
  int64_t min_elements_per_thread = 1 << 17;

  // Several casts of one matrix share one read of it. They must then be MXFP8.
  void Quantize(std::span<const Cast> casts) const;
  void Dequantize(const Cast& cast) const;
};

}  // namespace graphopt::fp8
