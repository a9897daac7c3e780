// The checks that the CPU's casts and CUDA's share.
#pragma once

#include "kernels/reference.h"

namespace graphopt::fp8 {

// What is wrong with the cast, or null.
inline const char* FindFault(const Cast& cast, bool writes_wide) {
  const auto& [dtype, rows, columns, row_stride, column_stride] = cast.layout;
  const Recipe& recipe = cast.recipe;
  constexpr int64_t kMax = int64_t{1} << 52;  // So that no count of bytes overflows.
  const auto fits = [](int64_t a, int64_t b) { return a <= kMax && (a == 0 || b <= kMax / a); };
  if (dtype > Wide::kFloat32 || recipe.format > Format::kE5M2 ||
      recipe.scaling > Scaling::kColumnBlocks) {
    return "the dtype, the format or the scaling is none of its enumerators";
  }
  if (rows < 0 || columns < 0 || row_stride < 0 || column_stride < 0)
    return "a size or a stride is negative";
  if (!fits(rows, columns) || !fits(rows, row_stride) || !fits(columns, column_stride))
    return "the matrix spans more than 2^52 elements";
  if (!recipe.has_blocks() && (recipe.floors || recipe.swizzled))
    return "only MXFP8 scales can be rounded down or swizzled";
  if (cast.scales == nullptr && ScaleBytes(cast.layout, recipe) > 0) return "the scales are null";
  if (rows == 0 || columns == 0) return nullptr;
  if (cast.wide == nullptr || cast.codes == nullptr) return "the matrix or the codes are null";
  const bool rows_nest = (columns == 1 || column_stride > 0) &&
                         (rows == 1 || row_stride > (columns - 1) * column_stride);
  const bool columns_nest =
      (rows == 1 || row_stride > 0) && (columns == 1 || column_stride > (rows - 1) * row_stride);
  if (writes_wide && !rows_nest && !columns_nest) return "the result's rows overlap or interleave";
  return nullptr;
}

}  // namespace graphopt::fp8
