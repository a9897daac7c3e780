// Dequantizes a tile. Highway includes this once for each target.
#if defined(GRAPHOPT_KERNELS_DEQUANTIZE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_KERNELS_DEQUANTIZE_INL_H
#undef GRAPHOPT_KERNELS_DEQUANTIZE_INL_H
#else
#define GRAPHOPT_KERNELS_DEQUANTIZE_INL_H
#endif

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::fp8::HWY_NAMESPACE {

template <Wide kDType, Format kFormat>
class Dequantizer {
  using T = Element<kDType>;
  static constexpr int kMantissa = MinifloatOf(kFormat).mantissa_bits;
  static constexpr int kMantissaMask = (1 << kMantissa) - 1;
  static constexpr int kBias = MinifloatOf(kFormat).bias;
  // Between these scales, every finite code gives a normal bfloat16.
  static constexpr int kLeastScale = kBias + kMantissa, kMostScale = 253 - kBias;
  static constexpr int kFetchDistance = 1024;

 public:
  explicit Dequantizer(const Tile& tile) : tile_(tile), limits_(LimitsOf(tile.recipe)) {}

  void Run() const {
    switch (tile_.recipe.scaling) {
      case Scaling::kRowBlocks:
        return Blocks<true>();
      case Scaling::kColumnBlocks:
        return Blocks<false>();
      default:
        return Rows();
    }
  }

 private:
  template <class D>
  static HWY_INLINE hn::Vec<D> LoadCodes(D d, const uint8_t* codes) {  // Their signs are extended.
    return hn::PromoteTo(
        d, hn::LoadU(hn::Rebind<int8_t, D>(), reinterpret_cast<const int8_t*>(codes)));
  }

  static HWY_INLINE bool AreFinite(const uint8_t* codes, Limits limits) {
    const hn::ScalableTag<int8_t> d;
    auto largest = hn::Zero(d);
#pragma GCC unroll 4
    for (int i = 0; i < kStep; i += 2 * kLanes)
      largest =
          hn::Max(largest, hn::And(hn::BitCast(d, hn::LoadU(d8, codes + i)), hn::Set(d, 127)));
    return hn::AllFalse(d, hn::Gt(largest, hn::Set(d, limits.max_code)));
  }

  // In a plain case the codes are finite, and no product overflows or is NaN.
  template <bool kIsPlain>
  static HWY_INLINE VF Multiply(const uint8_t* codes, VF scale, Limits limits) {
    const V32 code = LoadCodes(d32, codes), rest = hn::And(code, hn::Set(d32, 127));
    const VF product = hn::Mul(
        hn::CopySignToAbs(DecodeMagnitude<kMantissa, kBias>(rest), hn::BitCast(df, code)), scale);
    if constexpr (kIsPlain) return product;
    const auto above = [&](int limit) HWY_ATTR {
      return hn::RebindMask(df, hn::Gt(rest, hn::Set(d32, limit)));
    };
    const VF magnitude = hn::IfThenElse(above(limits.max_code), hn::Inf(df),
                                        hn::Min(hn::Abs(product), hn::Set(df, LargestOf(kDType))));
    return hn::IfThenElse(
        hn::Or(above(HWY_MIN(limits.infinity_code, kNaNCode - 1)), hn::IsNaN(product)),
        hn::BitCast(df, hn::Set(d32, kNaNBits)), hn::CopySignToAbs(magnitude, product));
  }

  // `scales` gives the vector at an element of the step.
  template <bool kIsPlain, class Scales>
  static HWY_INLINE void MultiplyStep(const uint8_t* codes, const Scales& scales, Limits limits,
                                      T* x, bool streams) {
#pragma GCC unroll 4
    for (int i = 0; i < kStep; i += kLanes) {
      const int half = i + kLanes / 2;
      StoreFloats<kDType>({Multiply<kIsPlain>(codes + i, scales(i), limits),
                           Multiply<kIsPlain>(codes + half, scales(half), limits)},
                          x + i, streams);
    }
  }

  // What turns a subnormal code into a normal one, of a format with kMantissa more binades below.
  static HWY_INLINE V8 Lifts() {
    alignas(16) static constexpr uint8_t kE4M3[16] = {0, 7, 14, 17, 20, 21, 22, 23, 24};
    alignas(16) static constexpr uint8_t kE5M2[16] = {0, 3, 6, 7, 8};
    return hn::LoadDup128(d8, kFormat == Format::kE4M3 ? kE4M3 : kE5M2);
  }

  // A code's power of two adds to the exponent, so a bfloat16 needs no wider lanes. `offset` gives
  // the rest, from a lifted code.
  template <class Offset>
  static HWY_INLINE V16 AddExponent(const uint8_t* codes, V8 lifts, const Offset& offset) {
    const V16 code = LoadCodes(d16, codes), rest = hn::And(code, Splat(127));
    const V16 lifted = hn::Add(rest, LookUp(lifts, hn::Min(rest, Splat(1 << kMantissa))));
    const V16 bits = hn::Add(hn::ShiftLeft<7 - kMantissa>(lifted), offset(lifted));
    return hn::OrAnd(hn::IfThenZeroElse(hn::Eq(rest, hn::Zero(d16)), bits), code, Splat(0x8000));
  }

  // The offset for each mantissa, in every 128 bits. Its rounded product serves all exponents.
  static HWY_INLINE V16 OffsetsFor(VF scale) {
    const auto product = [&](int first) HWY_ATTR {
      const V32 mantissa = hn::And(hn::Iota(d32, first), hn::Set(d32, kMantissaMask));
      const VF factor =
          hn::Or(hn::BitCast(df, hn::ShiftLeft<23 - kMantissa>(mantissa)), hn::Set(df, 1));
      const V32 own =
          hn::Add(hn::BitCast(d32, factor), hn::Set(d32, (kLeastScale - 127) * (1 << 23)));
      return hn::Sub(RoundToBFloats(hn::Mul(factor, scale)), own);
    };
    return UpperHalves(product(0), product(kLanes / 2));
  }

  static HWY_INLINE V16 OffsetOf(V16 lifted, V16 offsets) {
    const V16 mantissa = hn::And(lifted, Splat(kMantissaMask));
    return hn::TableLookupBytes(offsets, hn::Or(hn::Mul(mantissa, Splat(0x0202)), Splat(0x0100)));
  }

  template <bool kByRows, class D>
  static HWY_INLINE hn::Vec<D> LoadScales(D d, const uint8_t* scales, int i) {
    if constexpr (kByRows) return hn::Set(d, scales[i / kBlock]);
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<uint8_t, D>(), scales + i));
  }

  static HWY_INLINE VF ValuesOfScales(V32 scales) {
    const V32 bits = hn::Max(hn::ShiftLeft<23>(scales), hn::Set(d32, 1 << 22));
    return hn::BitCast(
        df, hn::IfThenElse(hn::Eq(scales, hn::Set(d32, kNaNScale)), hn::Set(d32, kNaNBits), bits));
  }

  // Whether a step's scales keep every finite code within the dtype's range.
  template <bool kByRows>
  static HWY_INLINE bool ArePlain(const uint8_t* scales) {
    constexpr int kMost = kDType == Wide::kFloat16 ? 141 - kBias : kMostScale;
    uint8_t worst = 0;
    for (int i = 0; i < (kByRows ? kStep / kBlock : kStep); ++i)
      worst = HWY_MAX(worst, static_cast<uint8_t>(scales[i] - kLeastScale));
    return worst <= kMost - kLeastScale;
  }

  template <bool kByRows>
  HWY_NOINLINE HWY_FLATTEN void Blocks() const {
    const Tile tile = tile_;
    const Limits limits = limits_;
    const V8 lifts = Lifts();
    bool are_plain[kMaxTileColumns / kStep];  // Of columns, whose scales serve each row.
    for (int64_t at = 0; !kByRows && at < tile.columns; at += kStep)
      are_plain[at / kStep] = ArePlain<false>(static_cast<const uint8_t*>(tile.scales) + at);

    for (int64_t row = 0; row < tile.rows; ++row) {
      const uint8_t* codes = tile.codes + row * tile.code_stride;
      const auto* scales =
          static_cast<const uint8_t*>(tile.scales) + (kByRows ? row * tile.columns / kBlock : 0);
      T* x = static_cast<T*>(tile.wide) + row * tile.wide_stride;
      for (int64_t step = 0; step < tile.columns / kStep; ++step) {
        FetchAhead(codes, kStep, kByRows ? kFetchDistance : 2 * tile.code_stride);
        const auto bytes = [&](int i) HWY_ATTR { return LoadScales<kByRows>(d32, scales, i); };
        if (!(kByRows ? ArePlain<true>(scales) : are_plain[step]) || !AreFinite(codes, limits)) {
          const auto values = [&](int i) HWY_ATTR { return ValuesOfScales(bytes(i)); };
          MultiplyStep<false>(codes, values, limits, x, tile.streams);
        } else if constexpr (kDType == Wide::kBFloat16) {
#pragma GCC unroll 8
          for (int i = 0; i < kStep; i += kLanes) {
            const V16 scale = LoadScales<kByRows>(d16, scales, i);
            const auto offset = [&](V16) HWY_ATTR {
              return hn::ShiftLeft<7>(hn::Sub(scale, Splat(kLeastScale)));
            };
            Put(AddExponent(codes + i, lifts, offset), d16, x + i, tile.streams);
          }
        } else {
          const auto values = [&](int i)
                                  HWY_ATTR { return hn::BitCast(df, hn::ShiftLeft<23>(bytes(i))); };
          MultiplyStep<true>(codes, values, limits, x, tile.streams);
        }
        codes += kStep, x += kStep, scales += kByRows ? kStep / kBlock : kStep;
      }
    }
  }

  HWY_NOINLINE HWY_FLATTEN void Rows() const {
    const Tile tile = tile_;
    const Limits limits = limits_;
    const V8 lifts = Lifts();
    for (int64_t row = 0; row < tile.rows; ++row) {
      const uint8_t* codes = tile.codes + row * tile.code_stride;
      T* x = static_cast<T*>(tile.wide) + row * tile.wide_stride;
      const float scale =
          LoadWide(Wide::kFloat32, tile.scales, tile.recipe.scaling == Scaling::kRow ? row : 0);
      const bool is_plain =
          scale >= ValueOfScale(kLeastScale) && scale * limits.max <= LargestOf(kDType);
      const VF factor = hn::Set(df, scale);
      const auto scales = [&](int) HWY_ATTR { return factor; };
      const V16 offsets = OffsetsFor(factor);
      for (int64_t at = 0; at < tile.columns; at += kStep) {
        FetchAhead(codes + at, kStep, kFetchDistance);
        if (!is_plain || !AreFinite(codes + at, limits)) {
          MultiplyStep<false>(codes + at, scales, limits, x + at, tile.streams);
        } else if constexpr (kDType == Wide::kBFloat16) {
          const auto offset = [&](V16 lifted) HWY_ATTR { return OffsetOf(lifted, offsets); };
#pragma GCC unroll 8
          for (int i = 0; i < kStep; i += kLanes)
            Put(AddExponent(codes + at + i, lifts, offset), d16, x + at + i, tile.streams);
        } else {
          MultiplyStep<true>(codes + at, scales, limits, x + at, tile.streams);
        }
      }
    }
  }

  const Tile& tile_;
  const Limits limits_;
};

}  // namespace graphopt::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
