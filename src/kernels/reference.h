// Whole casts, in plain loops. Tests hold the kernels to these, and kernels leave rare cases to
// them.
#pragma once

#include "kernels/scalar.h"

// Unrolled, a rare case would take registers from the kernel that it is part of.
#ifdef __CUDA_ARCH__
#define GRAPHOPT_KEEP_LOOP _Pragma("unroll 1")
#else
#define GRAPHOPT_KEEP_LOOP
#endif

namespace graphopt::fp8 {

// The two sides of a cast, in either direction. The side that is read is never written.
struct Cast {
  void* wide;
  Layout layout;
  Recipe recipe;
  uint8_t* codes;
  void* scales;

  GRAPHOPT_HOST_DEVICE int64_t WideIndex(int64_t row, int64_t column) const {
    return row * layout.row_stride + column * layout.column_stride;
  }
  GRAPHOPT_HOST_DEVICE int64_t CodeIndex(int64_t row, int64_t column) const {
    return row * layout.columns + column;
  }

  // Which scale an element has.
  GRAPHOPT_HOST_DEVICE int64_t ScaleIndex(int64_t row, int64_t column) const {
    if (!recipe.has_blocks()) return recipe.scaling == Scaling::kRow ? row : 0;
    const bool by_rows = recipe.scaling == Scaling::kRowBlocks;
    const uint64_t line = by_rows ? row : column;
    const uint64_t block = static_cast<uint64_t>(by_rows ? column : row) / kBlock;
    const int64_t blocks = CeilDiv(by_rows ? layout.columns : layout.rows, kBlock);
    if (!recipe.swizzled) return by_rows ? line * blocks + block : block * layout.columns + line;
    const uint64_t tile = line / 128 * CeilDiv(blocks, 4) + block / 4;
    return 512 * tile + 16 * (line % 32) + 4 * (line % 128 / 32) + block % 4;
  }

  GRAPHOPT_HOST_DEVICE uint8_t* scale_bytes() const { return static_cast<uint8_t*>(scales); }
  GRAPHOPT_HOST_DEVICE float ScaleAt(int64_t row, int64_t column) const {
    const int64_t index = ScaleIndex(row, column);
    return recipe.has_blocks() ? ValueOfScale(scale_bytes()[index])
                               : LoadWide(Wide::kFloat32, scales, index);
  }

  // Whether some bytes among its scales belong to no block. They are zero.
  bool pads_scales() const {
    Recipe plain = recipe;
    plain.swizzled = false;
    return ScaleBytes(layout, recipe) != ScaleBytes(layout, plain);
  }
};

inline Cast Quantizing(const void* x, const Layout& layout, const Recipe& recipe, Output output) {
  return {const_cast<void*>(x), layout, recipe, output.codes, output.scales};
}

inline Cast Dequantizing(const uint8_t* codes, const void* scales, const Recipe& recipe, void* x,
                         const Layout& layout) {
  return {x, layout, recipe, const_cast<uint8_t*>(codes), const_cast<void*>(scales)};
}

inline Recipe WithScaling(Recipe recipe, Scaling scaling) {
  recipe.scaling = scaling;
  return recipe;
}

// A rectangle of elements.
struct Region {
  int64_t row, column, rows, columns;

  GRAPHOPT_HOST_DEVICE Region Within(const Layout& layout) const {
    return {row, column, rows < layout.rows - row ? rows : layout.rows - row,
            columns < layout.columns - column ? columns : layout.columns - column};
  }
  template <class Visit>
  GRAPHOPT_HOST_DEVICE void ForEach(const Visit& visit) const {
    GRAPHOPT_KEEP_LOOP
    for (int64_t r = row; r < row + rows; ++r) {
      GRAPHOPT_KEEP_LOOP
      for (int64_t c = column; c < column + columns; ++c) visit(r, c);
    }
  }
};

namespace reference {

GRAPHOPT_HOST_DEVICE inline float Largest(const Cast& cast, const Region& region) {
  float largest = 0;
  region.ForEach([&](int64_t row, int64_t column) {
    const float x = LoadWide(cast.layout.dtype, cast.wide, cast.WideIndex(row, column));
    largest = fmaxf(largest, FiniteMagnitude(x));
  });
  return largest;
}

GRAPHOPT_HOST_DEVICE inline void EncodeAll(const Cast& cast, const Region& region, float scale) {
  region.ForEach([&](int64_t row, int64_t column) {
    const float x = LoadWide(cast.layout.dtype, cast.wide, cast.WideIndex(row, column));
    cast.codes[cast.CodeIndex(row, column)] = Encode(cast.recipe, x, scale);
  });
}

// For all the elements that share one scale.
GRAPHOPT_HOST_DEVICE inline void QuantizeGroup(const Cast& cast, const Region& group) {
  const float largest = Largest(cast, group);
  const int64_t index = cast.ScaleIndex(group.row, group.column);
  if (cast.recipe.has_blocks()) {
    cast.scale_bytes()[index] = BlockScale(cast.recipe, largest);
  } else {
    StoreWide(Wide::kFloat32, cast.scales, index, FloatScale(cast.recipe, largest));
  }
  EncodeAll(cast, group, cast.ScaleAt(group.row, group.column));
}

GRAPHOPT_HOST_DEVICE inline void DecodeAll(const Cast& cast, const Region& region) {
  region.ForEach([&](int64_t row, int64_t column) {
    const float x = Decode(cast.recipe, cast.codes[cast.CodeIndex(row, column)],
                           cast.ScaleAt(row, column), cast.layout.dtype);
    StoreWide(cast.layout.dtype, cast.wide, cast.WideIndex(row, column), x);
  });
}

inline void Quantize(const Cast& cast) {
  const int64_t rows = cast.layout.rows, columns = cast.layout.columns;
  if (cast.pads_scales()) memset(cast.scales, 0, ScaleBytes(cast.layout, cast.recipe));
  if (cast.recipe.scaling == Scaling::kTensor) return QuantizeGroup(cast, {0, 0, rows, columns});
  if (cast.recipe.scaling == Scaling::kRow) {
    for (int64_t row = 0; row < rows; ++row) QuantizeGroup(cast, {row, 0, 1, columns});
    return;
  }
  const int height = cast.recipe.scaling == Scaling::kRowBlocks ? 1 : kBlock;
  const int width = kBlock / height;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += width)
      QuantizeGroup(cast, Region{row, column, height, width}.Within(cast.layout));
  }
}

inline void Dequantize(const Cast& cast) {
  DecodeAll(cast, {0, 0, cast.layout.rows, cast.layout.columns});
}

}  // namespace reference
}  // namespace graphopt::fp8
