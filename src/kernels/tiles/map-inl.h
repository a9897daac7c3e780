// Pointwise loops and reductions over a tile. Highway includes this once for each target.
#if defined(GRAPHOPT_TILES_MAP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_TILES_MAP_INL_H
#undef GRAPHOPT_TILES_MAP_INL_H
#else
#define GRAPHOPT_TILES_MAP_INL_H
#endif

#include <utility>

#include "kernels/tiles/functions-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::tiles::HWY_NAMESPACE {

// The vectors of one element, or of its first chunk.
template <int kVectors>
struct Element {
  Vector parts[kVectors];

  HWY_INLINE void Read(const Matrix& matrix, int64_t o, int64_t i) {
    const float* at = matrix.data + o * matrix.outer + i * matrix.inner;
    if (matrix.is_shared) {
      GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) parts[v] = Splat(*at);
    } else {
      GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) parts[v] = hn::Load(df, at + v * kLanes);
    }
  }
  HWY_INLINE void Write(const Matrix& matrix, int64_t o, int64_t i) const {
    float* at = matrix.data + o * matrix.outer + i * matrix.inner;
    GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) hn::Store(parts[v], df, at + v * kLanes);
  }
  HWY_INLINE void Add(const Element& other) {
    GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) parts[v] = hn::Add(parts[v], other.parts[v]);
  }
};

template <Function kFunction, int kVectors>
HWY_INLINE Element<kVectors> Evaluate(const Matrix* in, int64_t o, int64_t i) {
  constexpr int kArity = ArityOf(kFunction);
  Element<kVectors> a, b, c;
  a.Read(in[0], o, i);
  kArity > 1 ? b.Read(in[1], o, i) : void(b = a);
  kArity > 2 ? c.Read(in[2], o, i) : void(c = a);
  GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) {
    a.parts[v] = Apply<kFunction>(a.parts[v], b.parts[v], c.parts[v]);
  }
  return a;
}

HWY_INLINE Matrix FromLane(const Matrix& matrix, int64_t lane) {
  return {matrix.data + (matrix.is_shared ? 0 : lane), matrix.outer, matrix.inner,
          matrix.is_shared};
}

template <Function kFunction, int kVectors>
HWY_INLINE void MapLanes(const Loops& loops, int64_t lane) {
  // These are copies, which the stores cannot alias.
  const Matrix out = FromLane(loops.out, lane);
  Matrix in[3];
  GRAPHOPT_UNROLL for (int k = 0; k < ArityOf(kFunction); ++k) in[k] = FromLane(loops.in[k], lane);
  const int64_t outer = loops.outer, inner = loops.inner;
  const bool adds = (kFunction == Function::kCopy || kFunction == Function::kMul) && loops.adds;
  Element<kVectors> sum;
  for (int64_t o = 0; o < outer; ++o) {
    if (adds && out.inner == 0) {
      sum.Read(out, o, 0);
      for (int64_t i = 0; i < inner; ++i) sum.Add(Evaluate<kFunction, kVectors>(in, o, i));
      sum.Write(out, o, 0);
      continue;
    }
    for (int64_t i = 0; i < inner; ++i) {
      Element<kVectors> value = Evaluate<kFunction, kVectors>(in, o, i);
      if (adds) {
        sum.Read(out, o, i);
        value.Add(sum);
      }
      value.Write(out, o, i);
    }
  }
}

// Four vectors at a time, or the whole tile if that is less.
template <Function kFunction>
void MapAs(const Loops& loops) {
  constexpr int kVectors = HWY_MIN(4, kRows / kLanes);
  if constexpr (kVectors > kVectorsInChunk) {
    if (loops.rows <= kChunk) return MapLanes<kFunction, kVectorsInChunk>(loops, 0);
  }
  for (int64_t lane = 0; lane < loops.rows; lane += int64_t{kVectors} * kLanes)
    MapLanes<kFunction, kVectors>(loops, lane);
}

template <size_t... kFunctions>
constexpr auto MapsOf(std::index_sequence<kFunctions...>) {
  return std::array{MapAs<Function(kFunctions)>...};
}

inline void Map(const Loops& loops) {
  static constexpr auto kMaps =
      MapsOf(std::make_index_sequence<static_cast<size_t>(Function::kZeroIfAtMost) + 1>());
  kMaps[static_cast<size_t>(loops.function)](loops);
}

inline void SumRows(const Loops& loops) {
  const Matrix out = loops.out, in = loops.in[0];
  const int64_t whole = loops.rows / kLanes * kLanes;
  const auto tail = hn::FirstN(df, loops.rows - whole);
  for (int64_t o = 0; o < loops.outer; ++o) {
    for (int64_t i = 0; i < loops.inner; ++i) {
      const float* at = in.data + o * in.outer + i * in.inner;
      Vector sum =
          whole < loops.rows ? hn::IfThenElseZero(tail, hn::Load(df, at + whole)) : Splat(0);
      for (int64_t row = 0; row < whole; row += kLanes) sum = hn::Add(sum, hn::Load(df, at + row));
      out.data[o * out.outer + i * out.inner] += hn::GetLane(hn::SumOfLanes(df, sum));
    }
  }
}

}  // namespace graphopt::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
