// Quantizes a tile to MXFP8. Highway includes this once for each target.
#if defined(GRAPHOPT_KERNELS_QUANTIZE_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_KERNELS_QUANTIZE_BLOCKS_INL_H
#undef GRAPHOPT_KERNELS_QUANTIZE_BLOCKS_INL_H
#else
#define GRAPHOPT_KERNELS_QUANTIZE_BLOCKS_INL_H
#endif

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::fp8::HWY_NAMESPACE {

// Scaling by a power of two subtracts from a key's exponent. We subtract an origin, which leaves
// zero for the binade below half the least subnormal code. No branch depends on how the finite
// values are spread, so heavy tails cost nothing.
template <Wide kDType, Format kFormat>
class BlockQuantizer {
  using T = Element<kDType>;
  static constexpr int kMantissa = MinifloatOf(kFormat).mantissa_bits;
  static constexpr int kFirstNormal = kMantissa + 2;  // In binades from the origin.
  // Under a lesser scale the origin would be negative, and subnormal keys would count.
  static constexpr int kLeastScale = MinifloatOf(kFormat).bias + kMantissa + 1;
  static constexpr int kMaxExponent = kFormat == Format::kE4M3 ? 8 : 15;
  static constexpr int kGroup = 8;  // The blocks whose maxima one tree of shuffles finds.
  static constexpr int kSpan = 64;  // The blocks whose scales are chosen together.
  static constexpr int kFetchDistance = 4096;  // In elements.

 public:
  explicit BlockQuantizer(const Tile& tile)
      : tile_(tile),
        limits_(LimitsOf(tile.recipe)),
        carry_(tile.recipe.floors ? 0 : 127 - (Reinterpret<uint32_t>(limits_.max) >> 16 & 127)) {}

  void Run() const { tile_.recipe.scaling == Scaling::kRowBlocks ? RowBlocks() : ColumnBlocks(); }

 private:
  // What the inner loops need. A local copy stays in registers while bytes are stored.
  struct Encoder {
    Specials specials;
    V8 factors;
    bool streams;

    // A magnitude in halves of a code's last place.
    struct Exact {
      V16 whole, fraction;
    };

    // Doubled, a key has its exponent in the upper byte, as an origin does.
    HWY_INLINE Exact Scale(V16 key, V16 origin) const {
      const V8 scaled = hn::SaturatedSub(AsBytes(hn::Add(key, key)), AsBytes(origin));
      const V8 binade = hn::Min(scaled, AsBytes(Splat(kFirstNormal << 8)));
      // A subnormal keeps its leading one, and each binade down halves its factor.
      const V16 digits = hn::Add(hn::BitCast(d16, hn::Sub(scaled, binade)), Splat(1 << 8));
      const V16 factor = hn::BitCast(d16, hn::TableLookupBytes(factors, binade));
      return {hn::MulHigh(digits, factor), hn::Mul(digits, factor)};
    }

    template <bool kAllFinite>
    HWY_INLINE V8 Encode(V16 low, V16 high, V16 low_origin, V16 high_origin) const {
      const Exact a = Scale(low, low_origin), b = Scale(high, high_origin);
      const V8 halves = PackBytes<uint8_t>(a.whole, b.whole);
      const V8 is_tie = hn::SaturatedSub(hn::And(halves, hn::Set(d8, 1)),
                                         PackBytes<int8_t>(a.fraction, b.fraction));
      V8 code = specials.Clamp(hn::AndNot(is_tie, hn::AverageRound(halves, hn::Zero(d8))));
      if constexpr (!kAllFinite) code = specials.Mark(code, low, high);
      return InOrder(WithSigns(code, low, high));
    }

    // `keys` and `origins` give the vectors at an element of the step.
    template <bool kAllFinite, class Keys, class Origins>
    HWY_INLINE void Step(uint8_t* codes, const Keys& keys, const Origins& origins) const {
      PutStep(codes, streams, [&](int i) HWY_ATTR {
        return Encode<kAllFinite>(keys(i), keys(i + kLanes), origins(i), origins(i + kLanes));
      });
    }
  };

  HWY_INLINE Encoder MakeEncoder() const {
    alignas(16) static constexpr uint8_t kFactors[16] = {0, 1, 2, 4, 8, 16};
    return {Specials(limits_), hn::LoadDup128(d8, kFactors), tile_.streams};
  }

  const T* WideRow(int64_t row) const {
    return static_cast<const T*>(tile_.wide) + row * tile_.wide_stride;
  }
  uint8_t* CodeRow(int64_t row) const { return tile_.codes + row * tile_.code_stride; }

  template <bool kAllFinite>
  static HWY_INLINE V16 MagnitudeOf(V16 key) {
    const V16 magnitude = Magnitude(key);
    if constexpr (kAllFinite) return magnitude;
    return hn::IfThenElseZero(hn::Lt(magnitude, Splat(kInfinityKey)), magnitude);
  }

  enum class Found : uint8_t { kNothing, kTinyBlock, kNonFinite };

  // Turns each block's maximum into its origin, and stores its scale. It takes whole vectors.
  HWY_INLINE Found ChooseScales(int16_t* maxima, int64_t count, uint8_t* scales) const {
    V16 largest_of_all = hn::Zero(d16), tiny = hn::Zero(d16);
    for (int64_t at = 0; at < count; at += kLanes) {
      const V16 largest = hn::Load(d16, maxima + at);
      const V16 scale =
          SubtractToZero(hn::ShiftRight<7>(hn::Add(largest, Splat(carry_))), Splat(kMaxExponent));
      const hn::Rebind<uint8_t, decltype(d16)> bytes;
      hn::StoreU(hn::DemoteTo(bytes, scale), bytes, scales + at);
      hn::Store(hn::ShiftLeft<8>(SubtractToZero(scale, Splat(kLeastScale))), d16, maxima + at);
      largest_of_all = hn::Max(largest_of_all, largest);
      tiny = hn::Or(tiny, hn::IfThenElseZero(hn::Lt(scale, Splat(kLeastScale)), largest));
    }
    if (!hn::AllTrue(d16, hn::Lt(largest_of_all, Splat(kInfinityKey)))) return Found::kNonFinite;
    return hn::AllTrue(d16, hn::Eq(tiny, hn::Zero(d16))) ? Found::kNothing : Found::kTinyBlock;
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
  static HWY_INLINE auto BlockMaxima(const int16_t* keys, int blocks) {
    const auto of = [&](int block) HWY_ATTR {
      if (block >= blocks) return hn::Zero(d16);
      V16 largest = MagnitudeOf<kAllFinite>(hn::LoadU(d16, keys + block * kBlock));
#pragma GCC unroll 4
      for (int i = kLanes; i < kBlock; i += kLanes)
        largest =
            hn::Max(largest, MagnitudeOf<kAllFinite>(hn::LoadU(d16, keys + block * kBlock + i)));
      return largest;
    };
    V16 pairs[kGroup / 2];
#pragma GCC unroll 4
    for (int i = 0; i < kGroup / 2; ++i) pairs[i] = Merge<uint16_t>(of(2 * i), of(2 * i + 1));
    return FoldToGroup(d16, Merge<uint64_t>(Merge<uint32_t>(pairs[0], pairs[1]),
                                            Merge<uint32_t>(pairs[2], pairs[3])));
  }

  // A span's keys are read twice, so those that take work are kept in `buffer`.
  static HWY_INLINE const int16_t* KeysOf(const T* x, int count, int16_t* buffer) {
    if constexpr (kDType == Wide::kBFloat16) return x;
#pragma GCC unroll 2
    for (int at = 0; at < count; at += kLanes)
      hn::Store(LoadKeys<kDType>(x + at), d16, buffer + at);
    return buffer;
  }

  // Writes nothing, and returns false, if it was wrong to take all for finite.
  template <bool kAllFinite>
  HWY_INLINE bool Span(const Encoder& encoder, const int16_t* keys, int64_t row, int64_t column,
                       int blocks) const {
    const hn::FixedTag<int16_t, kGroup> d;
    const T* x = WideRow(row) + column;
    uint8_t* codes = CodeRow(row) + column;
    uint8_t scales[kSpan];
    HWY_ALIGN int16_t origins[kSpan];  // At first, the maxima.
    for (int block = 0; block < CeilDiv(blocks, kLanes) * kLanes; block += kGroup) {
      const int16_t* group = keys + HWY_MIN(block, blocks) * kBlock;
      // A constant count takes the branches out of a whole group.
      hn::Store(HWY_LIKELY(block + kGroup <= blocks)
                    ? BlockMaxima<kAllFinite>(group, kGroup)
                    : BlockMaxima<kAllFinite>(group, blocks - block),
                d, origins + block);
    }
    const Found found = ChooseScales(origins, blocks, scales);
    if (found == Found::kNonFinite) return false;
    for (int at = 0; at < blocks * kBlock; at += kStep) {
      FetchAhead(x + at, kStep, kFetchDistance * sizeof(T));
      const int16_t* own = origins + static_cast<unsigned>(at) / kBlock;
      encoder.template Step<kAllFinite>(
          codes + at, [&](int i) HWY_ATTR { return hn::LoadU(d16, keys + at + i); },
          [&](int i) HWY_ATTR { return Splat(own[i / kBlock]); });
    }
    uint8_t* to = static_cast<uint8_t*>(tile_.scales) + (row * tile_.columns + column) / kBlock;
    blocks == kSpan ? memcpy(to, scales, kSpan) : memcpy(to, scales, blocks);
    for (int block = 0; found == Found::kTinyBlock && block < blocks; ++block)
      RedoIfTiny({row, column + block * kBlock, 1, kBlock}, scales[block]);
    return true;
  }

  HWY_NOINLINE HWY_FLATTEN void RowBlocks() const {
    const Encoder encoder = MakeEncoder();
    for (int64_t row = 0; row < tile_.rows; ++row) {
      for (int64_t column = 0; column < tile_.columns; column += kSpan * kBlock) {
        const int blocks = HWY_MIN(kSpan, (tile_.columns - column) / kBlock);
        HWY_ALIGN int16_t buffer[kSpan * kBlock];
        const int16_t* keys = KeysOf(WideRow(row) + column, blocks * kBlock, buffer);
        if (!Span<true>(encoder, keys, row, column, blocks))
          Span<false>(encoder, keys, row, column, blocks);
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
        for (const T* each : x)
          largest = hn::Max(largest, MagnitudeOf<kAllFinite>(LoadKeys<kDType>(each + at)));
        hn::Store(largest, d16, origins + at);
      }
    }
    auto* scales = static_cast<uint8_t*>(tile_.scales);
    const Found found = ChooseScales(origins, columns, scales);
    if (found == Found::kNonFinite) return false;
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
    for (int64_t at = 0; found == Found::kTinyBlock && at < columns; ++at)
      RedoIfTiny({0, at, rows, 1}, scales[at]);
    return true;
  }

  HWY_NOINLINE HWY_FLATTEN void ColumnBlocks() const {
    if (!Columns<true>()) Columns<false>();
  }

  const Tile& tile_;
  const Limits limits_;
  const int16_t carry_;  // Added to a maximum, it raises the exponent if the scale must go up.
};

}  // namespace graphopt::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
