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

// Walks a matrix, at some lanes of each element. It is a copy, which the stores cannot alias.
template <int kVectors>
struct Cursor {
  using Element = Vector[kVectors];

  HWY_INLINE Cursor(const Loops& loops, const Pointers& start, Place place, int64_t o, int64_t lane)
      : is_shared(loops.matrices[place].is_shared),
        step(loops.matrices[place].inner),
        at(start[place] + o * loops.matrices[place].outer + (is_shared ? 0 : lane)) {}

  HWY_INLINE void Read(Element& element) const {
    if (is_shared) {
      GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) element[v] = Splat(*at);
    } else {
      GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) element[v] =
          hn::LoadU(df, at + v * kLanes);
    }
  }
  HWY_INLINE void Take(Element& element) {
    Read(element);
    at += step;
  }
  HWY_INLINE void Put(const Element& element, bool adds) {
    GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = at + v * kLanes;
      hn::StoreU(adds ? hn::Add(element[v], hn::LoadU(df, to)) : element[v], df, to);
    }
    at += step;
  }

  bool is_shared;
  int64_t step;
  float* at;
};

template <Function kFunction, int kVectors>
HWY_INLINE void MapLine(const Loops& loops, const Pointers& start, int64_t o, int64_t lane) {
  constexpr int kArity = ArityOf(kFunction);
  constexpr bool kSums = kFunction == Function::kCopy || kFunction == Function::kMul;
  constexpr bool kFolds = kFunction == Function::kMax || kFunction == Function::kMin;
  const auto cursor = [&](Place place)
                          HWY_ATTR { return Cursor<kVectors>(loops, start, place, o, lane); };
  auto out = cursor(kOut), as = cursor(kA), bs = cursor(kB), cs = cursor(kC);
  Vector a[kVectors], b[kVectors], c[kVectors], result[kVectors];
  const bool adds = kSums && loops.adds;
  for (int64_t left = loops.inner; left > 0;) {
    as.Take(a);
    if constexpr (kArity > 1) bs.Take(b);
    if constexpr (kArity > 2) cs.Take(c);
    GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) {
      result[v] = Apply<kFunction>(a[v], (kArity > 1 ? b : a)[v], (kArity > 2 ? c : a)[v]);
    }
    for (--left; (kSums || kFolds) && out.step == 0 && left > 0; --left) {
      if constexpr (kSums) as.Take(a);
      if constexpr (kArity > 1) bs.Take(b);
      GRAPHOPT_UNROLL for (int v = 0; v < kVectors; ++v) {
        result[v] = kFolds       ? Apply<kFunction>(result[v], b[v], b[v])
                    : kArity > 1 ? hn::MulAdd(a[v], b[v], result[v])
                                 : hn::Add(a[v], result[v]);
      }
    }
    out.Put(result, adds);
  }
}

template <Function kFunction>
void Map(const Loops& loops, const Pointers& start, int64_t rows) {
  constexpr int kWidth = kVectorsAtOnce * kLanes;
  for (int64_t o = 0; o < loops.outer; ++o) {
    if (kWidth > kChunk && rows <= kChunk) {
      MapLine<kFunction, kVectorsInChunk>(loops, start, o, 0);
    } else {
      MapLine<kFunction, kVectorsAtOnce>(loops, start, o, 0);
      if (kWidth < kRows && rows > kWidth)
        MapLine<kFunction, kVectorsAtOnce>(loops, start, o, kWidth);
    }
  }
}

template <size_t... kIndices>
constexpr auto MapsOf(std::index_sequence<kIndices...>) {
  return std::array<Kernel, kFunctions>{Map<Function(kIndices)>...};
}

}  // namespace graphopt::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
