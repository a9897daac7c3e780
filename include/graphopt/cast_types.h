// How a matrix is stored in FP8. The CPU's casts and CUDA's share these, and they need no library.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GRAPHOPT_HOST_DEVICE __host__ __device__
#else
#define GRAPHOPT_HOST_DEVICE
#endif

namespace graphopt::fp8 {

enum class Wide : uint8_t { kBFloat16, kFloat16, kFloat32 };
enum class Format : uint8_t { kE4M3, kE5M2 };  // e4m3fn, which has no infinity, and e5m2.

// What shares one scale.
enum class Scaling : uint8_t {
  kTensor,        // One float.
  kRow,           // A float for each row.
  kRowBlocks,     // MXFP8: an E8M0 byte for each 1 x 32 elements.
  kColumnBlocks,  // MXFP8: one for each 32 x 1.
};
inline constexpr int kBlock = 32;

struct Recipe {
  Format format = Format::kE4M3;
  Scaling scaling = Scaling::kRowBlocks;
  bool floors = false;    // MXFP8 scales are rounded down, so the largest elements may be clipped.
  bool swizzled = false;  // MXFP8 scales lie in tiles of 128 x 4, as tensor cores read them.
  bool keeps_infinity = false;  // In e4m3, the code of 448 stands for an infinity.

  GRAPHOPT_HOST_DEVICE constexpr bool has_blocks() const { return scaling >= Scaling::kRowBlocks; }
};

// Of the wide matrix, with strides in elements. Its FP8 codes are dense and row-major.
struct Layout {
  Wide dtype = Wide::kBFloat16;
  int64_t rows = 0, columns = 0;
  int64_t row_stride = columns, column_stride = 1;
};

// Where a cast puts `rows * columns` codes, and `ScaleBytes` bytes of scales.
struct Output {
  uint8_t* codes = nullptr;
  void* scales = nullptr;
};

GRAPHOPT_HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

GRAPHOPT_HOST_DEVICE constexpr int64_t ScaleBytes(const Layout& layout, const Recipe& recipe) {
  if (!recipe.has_blocks()) return 4 * (recipe.scaling == Scaling::kRow ? layout.rows : 1);
  const bool by_rows = recipe.scaling == Scaling::kRowBlocks;
  const int64_t lines = by_rows ? layout.rows : layout.columns;
  const int64_t blocks = CeilDiv(by_rows ? layout.columns : layout.rows, kBlock);
  return recipe.swizzled ? CeilDiv(lines, 128) * CeilDiv(blocks, 4) * 512 : lines * blocks;
}

}  // namespace graphopt::fp8
