// Matmuls of a tile. Highway includes this once for each target.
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

// GCC would rather load it again for each of two uses, and loads then bound the loop.
HWY_INLINE Vector LoadOnce(const float* from) {
  Vector loaded = hn::LoadU(df, from);
#if HWY_ARCH_X86
  asm("" : "+v"(loaded.raw));
#endif
  return loaded;
}

// Goes down the result in blocks whose sums stay in registers, at some lanes of each element.
template <Function kFunction, bool kIsShared, int kVectors>
class Multiplier {
 public:
  static HWY_NOINLINE void Run(const Loops& loops, const Pointers& start, int64_t lane) {
    // Twelve sums and their operands fill sixteen registers.
    constexpr int kTall = HWY_MIN(8, (HWY_ARCH_X86 && kLanes < 16 ? 12 : 16) / kVectors);
    constexpr int kShort = kTall * 2 / 3;
    Multiplier multiplier(loops, start, lane);
    int64_t left = loops.outer;
    // Two short blocks keep more sums in flight than the remainder of a tall one does.
    for (; left >= kTall && left != int64_t{2} * kShort; left -= kTall) multiplier.Block<kTall>();
    for (; left >= kShort; left -= kShort) multiplier.Block<kShort>();
    for (; left > 0; --left) multiplier.Block<1>();
  }

 private:
  struct Cursor {
    HWY_INLINE Cursor(const Loops& loops, const Pointers& start, Place place, int64_t lane)
        : at(start[place] + lane),
          outer(loops.matrices[place].outer),
          inner(loops.matrices[place].inner) {}

    float* at;
    int64_t outer, inner;
  };

  HWY_INLINE Multiplier(const Loops& loops, const Pointers& start, int64_t lane)
      : out_(loops, start, kOut, lane),
        a_(loops, start, kA, kIsShared ? 0 : lane),
        b_(loops, start, kB, lane),
        c_(loops, start, kC, 0),
        d_(loops, start, kD, ArityOf(kFunction) > 1 ? lane : 0),
        depth_(loops.inner),
        adds_(loops.adds) {}

  template <int kHeight>
  HWY_INLINE void Block() {
    Vector sums[kHeight][kVectors];
    if (adds_) {
      GRAPHOPT_UNROLL for (int64_t i = 0; i < int64_t{kHeight} * kVectors; ++i) {
        const int64_t h = i / kVectors, v = i % kVectors;
        sums[h][v] = hn::LoadU(df, out_.at + h * out_.outer + v * kLanes);
      }
    } else {
      GRAPHOPT_UNROLL for (int h = 0; h < kHeight; ++h, c_.at += c_.outer) {
        GRAPHOPT_UNROLL for (Vector& sum : sums[h]) sum = Splat(*c_.at);
      }
    }
    Accumulate(sums);
    // A constant would be given a register for good, which the loop above cannot spare.
    static const volatile float kZero = 0;
    const Vector zero = Splat(kZero);
    GRAPHOPT_UNROLL for (int h = 0; h < kHeight; ++h, out_.at += out_.outer, d_.at += d_.outer) {
      GRAPHOPT_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
        const Vector d = ArityOf(kFunction) > 1 ? hn::LoadU(df, d_.at + v * kLanes) : zero;
        hn::StoreU(kFunction == Function::kRelu ? Relu(sums[h][v], zero)
                                                : Apply<kFunction>(sums[h][v], d, zero),
                   df, out_.at + v * kLanes);
      }
    }
    a_.at += kHeight * a_.outer;
  }

  template <int kHeight>
  HWY_INLINE void Accumulate(Vector (&sums)[kHeight][kVectors]) const {
    const float *a = a_.at, *b = b_.at;
    int64_t left = depth_;
    do {
      // Whichever are fewer wait in registers: the factors, or the vectors of b.
      if constexpr (kIsShared && kHeight < kVectors) {
        Vector factors[kHeight];
        GRAPHOPT_UNROLL for (int64_t h = 0; h < kHeight; ++h) factors[h] = Splat(a[h * a_.outer]);
        GRAPHOPT_UNROLL for (int64_t v = 0; v < kVectors; ++v) {
          const Vector column = LoadOnce(b + v * kLanes);
          GRAPHOPT_UNROLL for (int h = 0; h < kHeight; ++h) sums[h][v] =
              hn::MulAdd(factors[h], column, sums[h][v]);
        }
      } else {
        GRAPHOPT_UNROLL for (int64_t i = 0; i < int64_t{kHeight} * kVectors; ++i) {
          const int64_t h = i / kVectors, v = i % kVectors;
          const float* factor = a + h * a_.outer;
          sums[h][v] = hn::MulAdd(kIsShared ? Splat(*factor) : hn::LoadU(df, factor + v * kLanes),
                                  hn::LoadU(df, b + v * kLanes), sums[h][v]);
        }
      }
      a += a_.inner;
      b += b_.inner;
    } while (--left != 0);
  }

  Cursor out_, a_, b_, c_, d_;
  int64_t depth_;
  bool adds_;
};

template <Function kFunction, bool kIsShared = true>
HWY_INLINE void Multiply(const Loops& loops, const Pointers& start, int64_t lanes) {
  constexpr int kWidth = kVectorsAtOnce * kLanes;
  if (lanes <= kChunk)
    return Multiplier<kFunction, kIsShared, kVectorsInChunk>::Run(loops, start, 0);
  if constexpr (kWidth < kRows)
    Multiplier<kFunction, kIsShared, kVectorsAtOnce>::Run(loops, start, kWidth);
  Multiplier<kFunction, kIsShared, kVectorsAtOnce>::Run(loops, start, 0);
}

HWY_INLINE void MultiplySlab(const Loops& loops, const Pointers& start, int64_t rows) {
  using enum Function;
  if (!loops.matrices[kA].is_shared) return Multiply<kCopy, false>(loops, start, rows);
  if (loops.function == kCopy) return Multiply<kCopy>(loops, start, rows);
  if (loops.function == kRelu) return Multiply<kRelu>(loops, start, rows);
  if (loops.function == kAdd) return Multiply<kAdd>(loops, start, rows);
  if (loops.function == kMul) return Multiply<kMul>(loops, start, rows);
  Multiply<kZeroIfAtMost>(loops, start, rows);
}

inline void Matmul(const Loops& loops, const Pointers& start, int64_t rows) {
  // So much of b stays in the first cache.
  constexpr int32_t kDepth = 128;
  if (loops.inner < 2 * kDepth || loops.outer < 8) return MultiplySlab(loops, start, rows);
  Loops slab = loops;
  Pointers at = start;
  for (int32_t left = loops.inner; left > 0; left -= kDepth, slab.adds = true) {
    slab.inner = std::min(left, kDepth);
    slab.function = left > kDepth ? Function::kCopy : loops.function;
    MultiplySlab(slab, at, rows);
    for (const Place place : {kA, kB})
      at[place] += int64_t{slab.inner} * loops.matrices[place].inner;
  }
}

}  // namespace graphopt::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
