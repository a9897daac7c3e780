// The vector kernels, one set for each instruction set. They take a tile that is in their form.
#pragma once

#include <span>

#include "kernels/reference.h"

namespace graphopt::fp8 {

inline constexpr int64_t kStep = 64;  // The codes in the widest vector.
// With 32 rows, this many columns stay in the L2 cache between the two sweeps over them.
inline constexpr int64_t kMaxTileColumns = 2048;

// Its rows are dense, and whole steps long. With column blocks it is one block high at most, and no
// wider than kMaxTileColumns. Its scales are dense and plain.
struct Tile {
  Recipe recipe;
  Wide dtype;
  int64_t rows, columns;
  void* wide;
  int64_t wide_stride;
  uint8_t* codes;
  int64_t code_stride;
  void* scales;
  bool streams = false;    // What is written goes past the cache. Its rows start on cache lines.
  int64_t ahead = 0;       // The bytes from its wide elements to the next tile's, to fetch early.
  bool is_finite = false;  // Its wide elements are known to be. For a tensor's scale.
};

// What a scale needs to know of some elements.
struct Extent {
  float largest = 0;  // Of the finite magnitudes.
  bool is_finite = true;
};

struct Kernels {
  const char* name;
  Extent (*measure)(const Tile&);
  void (*quantize)(const Tile&);  // A tensor's scale is read, and all others are written.
  void (*dequantize)(const Tile&);
};

// Those that this machine runs, best first. It may run none.
std::span<const Kernels> SupportedKernels();

// Lets other threads see what this one has streamed.
void FinishStreams();

}  // namespace graphopt::fp8
