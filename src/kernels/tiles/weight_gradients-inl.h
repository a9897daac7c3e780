// Sums over a tile's rows, which make the weights' gradients. Highway includes this once for each
// target.
#if defined(GRAPHOPT_TILES_WEIGHT_GRADIENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_TILES_WEIGHT_GRADIENTS_INL_H
#undef GRAPHOPT_TILES_WEIGHT_GRADIENTS_INL_H
#else
#define GRAPHOPT_TILES_WEIGHT_GRADIENTS_INL_H
#endif

#include <algorithm>

#include "kernels/tiles/matmul-inl.h"
#include "kernels/tiles/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::tiles::HWY_NAMESPACE {

template <class D>
HWY_INLINE auto FoldToQuad(D d, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return v;
  } else {
    const hn::Half<D> half;
    return FoldToQuad(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

// The sum of one element's rows, spread over a vector.
template <bool kMultiplies, bool kIsWhole>
HWY_INLINE Vector SumLanes(const float* a, const float* b, int64_t rows) {
  Vector sum = Splat(0);
  GRAPHOPT_UNROLL for (int64_t row = 0; row < kRows; row += kLanes) {
    if (!kIsWhole && row >= rows) break;
    Vector term = hn::LoadU(df, a + row);
    if (kMultiplies) term = hn::Mul(term, hn::LoadU(df, b + row));
    if (!kIsWhole) term = hn::IfThenElseZero(hn::FirstN(df, rows - row), term);
    sum = row == 0 ? term : hn::Add(sum, term);
  }
  return sum;
}

// Four elements share the work of adding across lanes.
template <bool kMultiplies, bool kIsWhole>
HWY_INLINE void SumRowsOf(const Loops& loops, const Pointers& start, int64_t rows) {
  const hn::FixedTag<float, 4> quad;
  const Matrix out = loops.matrices[kOut], left = loops.matrices[kA], right = loops.matrices[kB];
  const int64_t count = loops.inner;
  for (int64_t o = 0; o < loops.outer; ++o) {
    const float *a = start[kA] + o * left.outer, *b = start[kB] + o * right.outer;
    float* to = start[kOut] + o * out.outer;
    const auto lanes_of = [&](int64_t i) GRAPHOPT_INLINE_LAMBDA {
      return SumLanes<kMultiplies, kIsWhole>(a + i * left.inner, b + i * right.inner, rows);
    };
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      Vector parts[4] = {lanes_of(i), lanes_of(i + 1), lanes_of(i + 2), lanes_of(i + 3)};
      TransposeQuads(df, parts);
      const Vector sums = hn::Add(hn::Add(parts[0], parts[1]), hn::Add(parts[2], parts[3]));
      hn::StoreU(hn::Add(hn::LoadU(quad, to + i), FoldToQuad(df, sums)), quad, to + i);
    }
    for (; i < count; ++i) to[i] += hn::GetLane(hn::SumOfLanes(df, lanes_of(i)));
  }
}

inline void SumRows(const Loops& loops, const Pointers& start, int64_t rows) {
  if (loops.function == Function::kMul) {
    rows == kRows ? SumRowsOf<true, true>(loops, start, rows)
                  : SumRowsOf<true, false>(loops, start, rows);
  } else {
    rows == kRows ? SumRowsOf<false, true>(loops, start, rows)
                  : SumRowsOf<false, false>(loops, start, rows);
  }
}

// A matmul whose depth is the rows, so one operand is turned back to [row][element].
inline void OuterProduct(const Loops& loops, const Pointers& start, int64_t rows) {
  alignas(64) float panel[kRows * kRows];
  if (loops.inner % kChunk != 0) std::ranges::fill(panel, 0);
  const int64_t step = loops.matrices[kB].inner;
  const Loops product{.matrices = {loops.matrices[kOut], {loops.matrices[kA].outer, 1}, {0, kRows}},
                      .outer = loops.outer,
                      .inner = static_cast<int32_t>(rows),
                      .adds = true};
  for (int64_t i = 0; i < loops.inner; i += kRows) {
    const int64_t width = std::min(kRows, loops.inner - i);
    Transpose(start[kB] + i * step, step, panel, kRows, width, WholeChunks(rows));
    Multiply<Function::kCopy>(product, {start[kOut] + i, start[kA], panel, panel, panel}, width);
  }
}

}  // namespace graphopt::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
