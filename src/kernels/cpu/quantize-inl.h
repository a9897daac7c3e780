// Quantizes a tile. Highway includes this once for each target.
#if defined(GRAPHOPT_KERNELS_QUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_KERNELS_QUANTIZE_INL_H
#undef GRAPHOPT_KERNELS_QUANTIZE_INL_H
#else
#define GRAPHOPT_KERNELS_QUANTIZE_INL_H
#endif

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::fp8::HWY_NAMESPACE {

constexpr int kInfinityKey = 0x7F80;

// A run's largest finite magnitude. Adding one to the exponent makes the others negative.
template <Wide kDType>
HWY_INLINE float LargestOfRun(const Element<kDType>* x, int64_t count) {
  using T = Element<kDType>;
  constexpr hn::ScalableTag<T> d;
  constexpr T kUnit = kDType == Wide::kFloat32 ? 1 << 23 : kDType == Wide::kFloat16 ? 1 << 10 : 128;
  auto largest = hn::Set(d, kUnit);
  for (int64_t i = 0; i < count; i += kStep) {
#pragma GCC unroll 16
    for (size_t j = 0; j < kStep; j += hn::MaxLanes(d)) {
      const auto magnitude = hn::And(hn::LoadU(d, x + i + j), hn::Set(d, hwy::LimitsMax<T>()));
      largest = hn::Max(largest, hn::Add(magnitude, hn::Set(d, kUnit)));
    }
  }
  const T bits = hn::GetLane(hn::MaxOfLanes(d, largest)) - kUnit;
  return LoadWide(kDType, &bits, 0);
}

template <Wide kDType>
float LargestOfTile(const Tile& tile) {
  float largest = 0;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const auto* x = static_cast<const Element<kDType>*>(tile.wide) + row * tile.wide_stride;
    largest = HWY_MAX(largest, LargestOfRun<kDType>(x, tile.columns));
  }
  return largest;
}

// Scaling by a power of two subtracts from a key's exponent. We subtract an origin, which leaves
// zero for the binade below half the least subnormal code. No branch depends on how the finite
// values are spread, so heavy tails cost nothing.
template <Wide kDType, Format kFormat>
class Quantizer {
  using T = Element<kDType>;
  static constexpr int kMantissa = MinifloatOf(kFormat).mantissa_bits;
  static constexpr int kFirstNormal = kMantissa + 2;  // In binades from the origin.
  // Under a lesser scale the origin would be negative, and subnormal keys would count.
  static constexpr int kLeastScale = MinifloatOf(kFormat).bias + kMantissa + 1;
  static constexpr int kMaxExponent = kFormat == Format::kE4M3 ? 8 : 15;
  static constexpr int kGroup = 8;  // The blocks whose maxima one tree of shuffles finds.
  static constexpr int kFetchDistance = 2048;

 public:
  explicit Quantizer(const Tile& tile)
      : tile_(tile),
        limits_(LimitsOf(tile.recipe)),
        carry_(tile.recipe.floors ? 0 : 127 - (Reinterpret<uint32_t>(limits_.max) >> 16 & 127)) {}

  void Run() const {
    switch (tile_.recipe.scaling) {
      case Scaling::kRowBlocks:
        return RowBlocks();
      case Scaling::kColumnBlocks:
        return ColumnBlocks();
      default:
        return Rows();
    }
  }

 private:
  // What the inner loops need. A local copy stays in registers while bytes are stored.
  struct Encoder {
    V16 top, infinity;
    V8 factors;
    bool streams;

    // The code comes in each lane's upper byte.
    template <bool kAllFinite>
    HWY_INLINE V16 Encode(V16 key, V16 origin) const {
      const V16 magnitude = Magnitude(key);
      const V16 scaled = hn::Min(SubtractToZero(magnitude, origin), top);
      // A subnormal keeps its leading one, and each binade down halves its factor.
      const V16 binade = hn::Min(hn::ShiftRight<7>(scaled), Splat(kFirstNormal));
      const V16 digits = hn::Sub(hn::Add(scaled, Splat(128)), hn::ShiftLeft<7>(binade));
      const V16 exact = hn::Mul(digits, LookUp(factors, binade));
      V16 code = hn::Add(hn::Add(exact, Splat(127)), hn::And(hn::ShiftRight<8>(exact), Splat(1)));
      if constexpr (!kAllFinite) {
        code = hn::IfThenElse(hn::Eq(magnitude, Splat(kInfinityKey)), infinity, code);
        code = hn::IfThenElse(hn::Gt(magnitude, Splat(kInfinityKey)), Splat(kNaNCode << 8), code);
      }
      return hn::Or(code, hn::Xor(key, magnitude));
    }

    // `keys` and `origins` give the vectors at an element of the step.
    template <bool kAllFinite, class Keys, class Origins>
    HWY_INLINE void Step(uint8_t* codes, const Keys& keys, const Origins& origins) const {
#pragma GCC unroll 4
      for (int i = 0; i < kStep; i += 2 * kLanes) {
        const V16 low = Encode<kAllFinite>(keys(i), origins(i));
        const V16 high = Encode<kAllFinite>(keys(i + kLanes), origins(i + kLanes));
        Put(hn::ConcatOdd(d8, hn::BitCast(d8, high), hn::BitCast(d8, low)), d8, codes + i, streams);
      }
    }
  };

  HWY_INLINE Encoder MakeEncoder() const {
    alignas(16) static constexpr uint8_t kFactors[16] = {0, 1, 2, 4, 8, 16};
    return {Splat((limits_.max_code << (7 - kMantissa)) + (kFirstNormal - 1) * 128),
            Splat(limits_.infinity_code << 8), hn::LoadDup128(d8, kFactors), tile_.streams};
  }

  const T* WideRow(int64_t row) const {
    return static_cast<const T*>(tile_.wide) + row * tile_.wide_stride;
  }
  uint8_t* CodeRow(int64_t row) const { return tile_.codes + row * tile_.code_stride; }

  template <bool kAllFinite>
  static HWY_INLINE V16 LoadMagnitudes(const T* x) {
    const V16 magnitude = Magnitude(LoadKeys<kDType>(x));
    if constexpr (kAllFinite) return magnitude;
    return hn::IfThenElseZero(hn::Lt(magnitude, Splat(kInfinityKey)), magnitude);
  }

  template <class D>
  static HWY_INLINE bool AreFinite(D d, hn::Vec<D> magnitudes) {
    return hn::AllTrue(d, hn::Lt(magnitudes, hn::Set(d, kInfinityKey)));
  }

  // Stores the scale and the origin for each lane's maximum. Returns whether any block is tiny.
  template <class D>
  HWY_INLINE bool StoreScales(D d, hn::Vec<D> largest, uint8_t* scales, int16_t* origins) const {
    const auto scale = SubtractToZero(hn::ShiftRight<7>(hn::Add(largest, hn::Set(d, carry_))),
                                      hn::Set(d, kMaxExponent));
    const hn::Rebind<uint8_t, D> bytes;
    hn::StoreU(hn::DemoteTo(bytes, scale), bytes, scales);
    hn::StoreU(hn::ShiftLeft<7>(SubtractToZero(scale, hn::Set(d, kLeastScale))), d, origins);
    return !hn::AllFalse(
        d, hn::And(hn::Lt(scale, hn::Set(d, kLeastScale)), hn::Gt(largest, hn::Zero(d))));
  }

  // For a block under 2^-94 at most, whose keys will not do.
  HWY_NOINLINE void RedoIfTiny(const Region& block, uint8_t scale) const {
    if (scale >= kLeastScale) return;
    // With this width, the reference finds the codes of the tile's rows.
    const Layout layout{kDType, tile_.rows, tile_.code_stride, tile_.wide_stride};
    reference::EncodeAll({tile_.wide, layout, tile_.recipe, tile_.codes, nullptr}, block,
                         ValueOfScale(scale));
  }

  // Halves the lanes of each operand, and interleaves what remains in units of `Unit`.
  template <class Unit>
  static HWY_INLINE V16 Merge(V16 a, V16 b) {
    const hn::ScalableTag<Unit> d;
    const auto x = hn::BitCast(d, a), y = hn::BitCast(d, b);
    return hn::Max(hn::BitCast(d16, hn::InterleaveLower(d, x, y)),
                   hn::BitCast(d16, hn::InterleaveUpper(d, x, y)));
  }

  template <class D>
  static HWY_INLINE auto FoldToGroup(D d, hn::Vec<D> v) {
    if constexpr (hn::MaxLanes(D()) == kGroup) {
      return v;
    } else {
      const hn::Half<decltype(d)> half;
      return FoldToGroup(half, hn::Max(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
    }
  }

  // One lane for each of `blocks` blocks, and zero in the rest.
  template <bool kAllFinite>
  static HWY_INLINE auto BlockMaxima(const T* x, int blocks) {
    const auto of = [&](int block) HWY_ATTR {
      if (block >= blocks) return hn::Zero(d16);
      V16 largest = LoadMagnitudes<kAllFinite>(x + block * kBlock);
#pragma GCC unroll 4
      for (int i = kLanes; i < kBlock; i += kLanes)
        largest = hn::Max(largest, LoadMagnitudes<kAllFinite>(x + block * kBlock + i));
      return largest;
    };
    V16 pairs[kGroup / 2];
#pragma GCC unroll 4
    for (int i = 0; i < kGroup / 2; ++i) pairs[i] = Merge<uint16_t>(of(2 * i), of(2 * i + 1));
    return FoldToGroup(d16, Merge<uint64_t>(Merge<uint32_t>(pairs[0], pairs[1]),
                                            Merge<uint32_t>(pairs[2], pairs[3])));
  }

  // Writes nothing, and returns false, if it was wrong to take all for finite.
  template <bool kAllFinite>
  HWY_INLINE bool Span(const Encoder& encoder, int64_t row, int64_t column, int blocks) const {
    const hn::FixedTag<int16_t, kGroup> d;
    const T* x = WideRow(row) + column;
    uint8_t* codes = CodeRow(row) + column;
    uint8_t scales[kSpan];
    int16_t origins[kSpan];
    bool has_tiny = false;
    for (int block = 0; block < blocks; block += kGroup) {
      const auto largest = BlockMaxima<kAllFinite>(x + block * kBlock, blocks - block);
      if (!AreFinite(d, largest)) return false;
      has_tiny |= StoreScales(d, largest, scales + block, origins + block);
    }
    for (int at = 0; at < blocks * kBlock; at += kStep) {
      FetchAhead(x + at, kStep, kFetchDistance * sizeof(T));
      const int16_t* own = origins + static_cast<unsigned>(at) / kBlock;
      encoder.template Step<kAllFinite>(
          codes + at, [&](int i) HWY_ATTR { return LoadKeys<kDType>(x + at + i); },
          [&](int i) HWY_ATTR { return Splat(own[i / kBlock]); });
    }
    uint8_t* to = static_cast<uint8_t*>(tile_.scales) + (row * tile_.columns + column) / kBlock;
    blocks == kSpan ? memcpy(to, scales, kSpan) : memcpy(to, scales, blocks);
    for (int block = 0; has_tiny && block < blocks; ++block)
      RedoIfTiny({row, column + block * kBlock, 1, kBlock}, scales[block]);
    return true;
  }
  static constexpr int kSpan = 32;  // In blocks.

  HWY_NOINLINE HWY_FLATTEN void RowBlocks() const {
    const Encoder encoder = MakeEncoder();
    for (int64_t row = 0; row < tile_.rows; ++row) {
      for (int64_t column = 0; column < tile_.columns; column += kSpan * kBlock) {
        const int blocks = HWY_MIN(kSpan, (tile_.columns - column) / kBlock);
        if (!Span<true>(encoder, row, column, blocks)) Span<false>(encoder, row, column, blocks);
      }
    }
  }

  // Both sweeps go along the rows: those of one block may all share a set of the cache.
  template <bool kAllFinite>
  HWY_INLINE bool Columns() const {
    const int64_t rows = tile_.rows, columns = tile_.columns, ahead = tile_.ahead;
    HWY_ALIGN int16_t origins[kMaxTileColumns];  // At first, the maxima.
    memset(origins, 0, columns * sizeof(int16_t));
    for (int64_t row = 0; row < rows; row += 4) {
      const T* x[4];
      for (int i = 0; i < 4; ++i) x[i] = WideRow(HWY_MIN(row + i, rows - 1));
      for (int64_t at = 0; at < columns; at += kLanes) {
        V16 largest = hn::Load(d16, origins + at);
#pragma GCC unroll 4
        for (const T* each : x) largest = hn::Max(largest, LoadMagnitudes<kAllFinite>(each + at));
        hn::Store(largest, d16, origins + at);
      }
    }
    auto* scales = static_cast<uint8_t*>(tile_.scales);
    bool has_tiny = false;
    for (int64_t at = 0; at < columns; at += kLanes) {
      const V16 largest = hn::Load(d16, origins + at);
      if (!AreFinite(d16, largest)) return false;
      has_tiny |= StoreScales(d16, largest, scales + at, origins + at);
    }
    const Encoder encoder = MakeEncoder();
    for (int64_t row = 0; row < rows; ++row) {
      const T* x = WideRow(row);
      uint8_t* codes = CodeRow(row);
      for (int64_t at = 0; at < columns; at += kStep) {
        FetchAhead(x + at, kStep, ahead);
        encoder.template Step<kAllFinite>(
            codes + at, [&](int i) HWY_ATTR { return LoadKeys<kDType>(x + at + i); },
            [&](int i) HWY_ATTR { return hn::Load(d16, origins + at + i); });
      }
    }
    for (int64_t at = 0; has_tiny && at < columns; ++at) RedoIfTiny({0, at, rows, 1}, scales[at]);
    return true;
  }

  HWY_NOINLINE HWY_FLATTEN void ColumnBlocks() const {
    if (!Columns<true>()) Columns<false>();
  }

  HWY_NOINLINE HWY_FLATTEN void Rows() const {
    const Encoder encoder = MakeEncoder();
    const int64_t columns = tile_.columns;
    const bool by_rows = tile_.recipe.scaling == Scaling::kRow;
    const int64_t ahead = HWY_MAX(by_rows ? tile_.wide_stride : 0, kFetchDistance) * sizeof(T);
    for (int64_t row = 0; row < tile_.rows; ++row) {
      const T* x = WideRow(row);
      uint8_t* codes = CodeRow(row);
      const float scale = by_rows ? FloatScale(tile_.recipe, LargestOfRun<kDType>(x, columns))
                                  : LoadWide(Wide::kFloat32, tile_.scales, 0);
      if (by_rows) StoreWide(Wide::kFloat32, tile_.scales, row, scale);
      const VF divisor = hn::Set(df, scale);
      for (int64_t at = 0; at < columns; at += kStep) {
        FetchAhead(x + at, kStep, ahead);
        encoder.template Step<false>(
            codes + at,
            [&](int i) HWY_ATTR { return LoadQuotientKeys<kDType>(x + at + i, divisor); },
            [](int) HWY_ATTR { return Splat((127 - kLeastScale) << 7); });
      }
    }
  }

  const Tile& tile_;
  const Limits limits_;
  const int16_t carry_;  // Added to a maximum, it raises the exponent if the scale must go up.
};

}  // namespace graphopt::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
