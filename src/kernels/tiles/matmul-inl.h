// Matmuls and transposes of a tile. Highway includes this once for each target.
#if defined(GRAPHOPT_TILES_MATMUL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_TILES_MATMUL_INL_H
#undef GRAPHOPT_TILES_MATMUL_INL_H
#else
#define GRAPHOPT_TILES_MATMUL_INL_H
#endif

#include <algorithm>

#include "kernels/tiles/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::tiles::HWY_NAMESPACE {

// c[m][lanes] = bias[m] + the sum over k of a[m][k] * b[k][lanes]
struct Gemm {
  const float *a, *b, *bias;
  float* c;
  int64_t a_m, a_k, b_k, c_m, bias_m, depth;
  bool adds, is_rectified;  // Never both.
};

// The sums stay in registers.
template <int kHeight, int kVectors>
HWY_INLINE void MultiplyBlock(const Gemm& gemm, int64_t m, int64_t lane) {
  Vector sums[kHeight][kVectors];
  GRAPHOPT_UNROLL for (int h = 0; h < kHeight; ++h) {
    const Vector start = Splat(gemm.bias != nullptr ? gemm.bias[(m + h) * gemm.bias_m] : 0);
    GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) sums[h][v] = start;
  }
  const int64_t a_m = gemm.a_m, a_k = gemm.a_k, b_k = gemm.b_k, c_m = gemm.c_m;
  const float *a = gemm.a + m * a_m, *b = gemm.b + lane;
#pragma GCC unroll 2
  for (int64_t k = gemm.depth; k > 0; --k, a += a_k, b += b_k) {
    Vector column[kVectors];
    GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) column[v] = hn::Load(df, b + v * kLanes);
    GRAPHOPT_UNROLL for (int h = 0; h < kHeight; ++h) {
      const Vector factor = Splat(a[h * a_m]);
      GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[h][v] = hn::MulAdd(factor, column[v], sums[h][v]);
      }
    }
  }
  const auto finish = [&](const auto& last_step) HWY_ATTR {
    float* c = gemm.c + m * c_m + lane;
    GRAPHOPT_UNROLL for (int h = 0; h < kHeight; ++h, c += c_m) {
      GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) {
        hn::Store(last_step(sums[h][v], c + v * kLanes), df, c + v * kLanes);
      }
    }
  };
  if (gemm.adds)
    return finish([](Vector sum, const float* old)
                      HWY_ATTR { return hn::Add(sum, hn::Load(df, old)); });
  if (gemm.is_rectified) return finish([](Vector sum, const float*) HWY_ATTR { return Relu(sum); });
  finish([](Vector sum, const float*) HWY_ATTR { return sum; });
}

template <int kHeight>
void MultiplyBand(const Gemm& gemm, int64_t m, int64_t lanes) {
  // With the column and the factor, the sums must fit in the registers.
  constexpr int kRegisters = HWY_ARCH_X86 && kLanes < 16 ? 16 : 32;
  constexpr auto kFits = [](int vectors) { return (kHeight + 1) * vectors < kRegisters; };
  constexpr int kWide = kLanes < 16 && kFits(4) ? 4 : 2;
  int64_t lane = 0;
  for (; lane + kWide * kLanes <= lanes; lane += kWide * kLanes)
    MultiplyBlock<kHeight, kWide>(gemm, m, lane);
  if constexpr (kWide > kVectorsInChunk) {
    if (lane < lanes) MultiplyBlock<kHeight, kVectorsInChunk>(gemm, m, lane);
  }
}

// `lanes` is one chunk or two.
inline void Multiply(const Gemm& gemm, int64_t height, int64_t lanes) {
  int64_t m = 0;
  // Two bands of four keep more sums in flight than a band of two does.
  for (; height - m >= 6 && height - m != 8; m += 6) MultiplyBand<6>(gemm, m, lanes);
  for (; height - m >= 4; m += 4) MultiplyBand<4>(gemm, m, lanes);
  for (; height - m >= 2; m += 2) MultiplyBand<2>(gemm, m, lanes);
  if (m < height) MultiplyBand<1>(gemm, m, lanes);
}

inline void Matmul(const Loops& loops) {
  const auto& [weight, x, bias] = loops.in;
  Multiply(
      {weight.data, x.data, bias.data, loops.out.data, weight.outer, weight.inner, x.inner,
       loops.out.outer, bias.outer, loops.inner, loops.adds, loops.function == Function::kRelu},
      loops.outer, WholeChunks(loops.rows));
}

HWY_INLINE void TransposeFourByFour(const float* from, int64_t from_stride, float* to,
                                    int64_t to_stride) {
  const hn::FixedTag<float, 4> d;
  const auto a = hn::LoadU(d, from), b = hn::LoadU(d, from + from_stride);
  const auto c = hn::LoadU(d, from + 2 * from_stride), e = hn::LoadU(d, from + 3 * from_stride);
  const auto low_ac = hn::InterleaveLower(d, a, c), high_ac = hn::InterleaveUpper(d, a, c);
  const auto low_be = hn::InterleaveLower(d, b, e), high_be = hn::InterleaveUpper(d, b, e);
  hn::StoreU(hn::InterleaveLower(d, low_ac, low_be), d, to);
  hn::StoreU(hn::InterleaveUpper(d, low_ac, low_be), d, to + to_stride);
  hn::StoreU(hn::InterleaveLower(d, high_ac, high_be), d, to + 2 * to_stride);
  hn::StoreU(hn::InterleaveUpper(d, high_ac, high_be), d, to + 3 * to_stride);
}

inline void Transpose(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                      int64_t rows, int64_t columns) {
  constexpr int64_t kSide = 64;  // Such a block stays in the first cache.
  const int64_t whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  const auto move_block = [&](int64_t top, int64_t left) HWY_ATTR {
    for (int64_t r = top; r < std::min(top + kSide, whole_rows); r += 4) {
      for (int64_t c = left; c < std::min(left + kSide, whole_columns); c += 4)
        TransposeFourByFour(from + r * from_stride + c, from_stride, to + c * to_stride + r,
                            to_stride);
    }
  };
  for (int64_t top = 0; top < whole_rows; top += kSide) {
    for (int64_t left = 0; left < whole_columns; left += kSide) move_block(top, left);
  }
  for (int64_t c = whole_columns; c < columns; ++c) {
    for (int64_t r = 0; r < whole_rows; ++r) to[c * to_stride + r] = from[r * from_stride + c];
  }
  for (int64_t r = whole_rows; r < rows; ++r) {
    for (int64_t c = 0; c < columns; ++c) to[c * to_stride + r] = from[r * from_stride + c];
  }
}

// A matmul whose depth is the rows, so one operand is turned back to [row][element].
inline void OuterProduct(const Loops& loops) {
  constexpr int64_t kWidth = 2 * kChunk;
  alignas(64) float panel[kRows * kWidth];
  const Matrix &left = loops.in[0], &right = loops.in[1];
  if (loops.inner % kChunk != 0) std::ranges::fill(panel, 0);
  for (int64_t i = 0; i < loops.inner; i += kWidth) {
    const int64_t width = std::min(kWidth, loops.inner - i);
    Transpose(right.data + i * right.inner, right.inner, panel, kWidth, width,
              WholeChunks(loops.rows));
    Multiply({left.data, panel, nullptr, loops.out.data + i, left.outer, 1, kWidth, loops.out.outer,
              0, loops.rows, /*adds=*/true, /*is_rectified=*/false},
             loops.outer, WholeChunks(width));
  }
}

}  // namespace graphopt::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
