// Transposes between rows and tiles. Highway includes this once for each target.
#if defined(GRAPHOPT_TILES_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_TILES_TRANSPOSE_INL_H
#undef GRAPHOPT_TILES_TRANSPOSE_INL_H
#else
#define GRAPHOPT_TILES_TRANSPOSE_INL_H
#endif

#include <algorithm>

#include "kernels/tiles/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::tiles::HWY_NAMESPACE {

// Four floats from each of every fourth row.
template <class D>
HWY_INLINE hn::Vec<D> LoadQuads(D d, const float* from, int64_t stride) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    const int64_t rows = hn::MaxLanes(half);
    return hn::Combine(d, LoadQuads(half, from + rows * stride, stride),
                       LoadQuads(half, from, stride));
  }
}

// Within each four lanes.
template <class D>
HWY_INLINE void TransposeQuads(D d, hn::Vec<D> (&v)[4]) {
  const auto low_even = hn::InterleaveLower(d, v[0], v[2]),
             high_even = hn::InterleaveUpper(d, v[0], v[2]);
  const auto low_odd = hn::InterleaveLower(d, v[1], v[3]),
             high_odd = hn::InterleaveUpper(d, v[1], v[3]);
  v[0] = hn::InterleaveLower(d, low_even, low_odd);
  v[1] = hn::InterleaveUpper(d, low_even, low_odd);
  v[2] = hn::InterleaveLower(d, high_even, high_odd);
  v[3] = hn::InterleaveUpper(d, high_even, high_odd);
}

// In blocks of a vector's worth of rows by four columns. The last of each overlaps its neighbour.
template <class D>
HWY_INLINE void TransposeBlocks(D d, const float* from, int64_t from_stride, float* to,
                                int64_t to_stride, int64_t rows, int64_t columns) {
  constexpr int64_t kHeight = hn::MaxLanes(D());
  // Such a panel stays in the first cache.
  constexpr int64_t kWidth = 64;
  for (int64_t left = 0; left < columns; left += kWidth) {
    for (int64_t top = 0; top < rows; top += kHeight) {
      const int64_t r = std::min(top, rows - kHeight), right = std::min(left + kWidth, columns);
      for (int64_t column = left; column < right; column += 4) {
        const int64_t c = std::min(column, columns - 4);
        hn::Vec<D> block[4];
        GRAPHOPT_UNROLL for (int i = 0; i < 4; ++i) {
          block[i] = LoadQuads(d, from + (r + i) * from_stride + c, from_stride);
        }
        TransposeQuads(d, block);
        GRAPHOPT_UNROLL for (int i = 0; i < 4; ++i)
            hn::StoreU(block[i], d, to + (c + i) * to_stride + r);
      }
    }
  }
}

inline void Transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                      int64_t rows, int64_t columns) {
  if (rows >= kLanes && columns >= 4)
    return TransposeBlocks(df, from, from_stride, to, to_stride, rows, columns);
  if (rows >= 4 && columns >= 4)
    return TransposeBlocks(hn::FixedTag<float, 4>(), from, from_stride, to, to_stride, rows,
                           columns);
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
  }
}

}  // namespace graphopt::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
