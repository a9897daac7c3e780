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
  static constexpr int kBias = MinifloatOf(kFormat).bias;
  // Between these scales, every finite code gives a normal bfloat16, and exponents add up in bytes.
  static constexpr int kLeastScale = kBias + kMantissa, kMostScale = 254 - 2 * kBias;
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

  // A scale's products with the codes of the two lowest binades, in bfloat16. Those of other codes
  // differ only in the exponent, so they need no wider lanes than bytes.
  struct Products {
    V8 mantissas;  // Doubled.
    V8 drops;      // From the scale's exponent to the product's.
    V8 exponent;   // The scale's.

    static HWY_INLINE Products Of(float scale) {
      const auto product = [&](int first) HWY_ATTR {
        // Packing works within each 128 bits, so they all get the whole table.
        const V32 code = hn::Add(hn::And(hn::Iota(d32, 0), hn::Set(d32, 3)), hn::Set(d32, first));
        const VF value = hn::Mul(DecodeMagnitude<kMantissa, kBias>(code), hn::Set(df, scale));
        return hn::ShiftRight<16>(RoundToBFloats(value));
      };
      const V16 low = hn::ReorderDemote2To(d16, product(0), product(4));
      const V16 high = hn::ReorderDemote2To(d16, product(8), product(12));
      const V8 mantissas = PackBytes<uint8_t>(hn::And(low, Splat(127)), hn::And(high, Splat(127)));
      const V8 exponents = PackBytes<uint8_t>(hn::ShiftRight<7>(low), hn::ShiftRight<7>(high));
      const V8 own = hn::Set(d8, Reinterpret<uint32_t>(scale) >> 23);
      return {hn::Add(mantissas, mantissas), hn::Sub(own, exponents), own};
    }

    // `exponents` gives those of the scales at an element of the step. They stand in for
    // `exponent`, and must not exceed it, or a zero would not drop far enough.
    template <class Exponents>
    HWY_INLINE void Step(const uint8_t* codes, const Exponents& exponents, T* x,
                         bool streams) const {
#pragma GCC unroll 4
      for (int i = 0; i < kStep; i += 2 * kLanes) {
        const V8 code = AsIfPacked(hn::LoadU(d8, codes + i));
        const V8 rest = hn::And(code, hn::Set(d8, 127));
        const V8 above = hn::And(hn::SaturatedSub(rest, hn::Set(d8, 1 << kMantissa)),
                                 hn::Set(d8, 128 - (1 << kMantissa)));
        const V8 index = hn::Sub(rest, above);
        const V8 binades = AsBytes(hn::ShiftRight<kMantissa>(hn::BitCast(d16, above)));
        const V8 upper =
            hn::SaturatedSub(hn::Add(binades, exponents(i)), hn::TableLookupBytes(drops, index));
        const V8 lower = hn::TableLookupBytes(mantissas, index);
        const V8 signs =
            hn::BitCast(d8, hn::BroadcastSignBit(hn::BitCast(hn::ScalableTag<int8_t>(), code)));
        // Averaging with all ones halves a doubled magnitude, and sets its sign.
        const auto halve = [](V8 doubled, V8 sign) HWY_ATTR {
          return hn::BitCast(d16,
                             hn::AverageRound(hn::BitCast(du16, doubled), hn::BitCast(du16, sign)));
        };
        const V16 low =
            halve(hn::InterleaveLower(d8, lower, upper), hn::InterleaveLower(d8, signs, signs));
        const V16 high =
            halve(hn::InterleaveUpper(d8, lower, upper), hn::InterleaveUpper(d8, signs, signs));
        Put(low, d16, x + i, streams);
        Put(high, d16, x + i + kLanes, streams);
      }
    }
  };

  // The scales of a vector of codes, in the same order.
  template <bool kByRows>
  static HWY_INLINE V8 LoadExponents(const uint8_t* scales, int i) {
    if constexpr (!kByRows) return AsIfPacked(hn::LoadU(d8, scales + i));
    const V8 first = hn::Set(d8, scales[i / kBlock]);
    if constexpr (kLanes < kBlock) return first;
    const hn::ScalableTag<uint64_t> d;
    const V8 second = hn::Set(d8, scales[i / kBlock + 1]);
    return hn::BitCast(d8, hn::InterleaveLower(d, hn::BitCast(d, first), hn::BitCast(d, second)));
  }

  template <bool kByRows>
  static HWY_INLINE V32 LoadScales(const uint8_t* scales, int i) {
    if constexpr (kByRows) return hn::Set(d32, scales[i / kBlock]);
    return hn::PromoteTo(d32, hn::LoadU(hn::Rebind<uint8_t, decltype(d32)>(), scales + i));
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

  // Inlined, the rare case would take the registers that hold the plain one's constants.
  template <class Scales>
  HWY_NOINLINE HWY_FLATTEN void RareStep(const uint8_t* codes, const Scales scales, T* x) const {
    MultiplyStep<false>(codes, scales, limits_, x, tile_.streams);
  }

  template <bool kByRows>
  HWY_NOINLINE HWY_FLATTEN void Blocks() const {
    const Tile tile = tile_;
    const Limits limits = limits_;
    const Products products = Products::Of(ValueOfScale(kMostScale));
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
        const auto bytes = [scales](int i) HWY_ATTR { return LoadScales<kByRows>(scales, i); };
        const bool is_plain = kByRows ? ArePlain<true>(scales) : are_plain[step];
        if (HWY_UNLIKELY(!is_plain || !AreFinite(codes, limits))) {
          RareStep(codes, [bytes](int i) HWY_ATTR { return ValuesOfScales(bytes(i)); }, x);
        } else if constexpr (kDType == Wide::kBFloat16) {
          const auto exponents = [&](int i) HWY_ATTR { return LoadExponents<kByRows>(scales, i); };
          products.Step(codes, exponents, x, tile.streams);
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
    for (int64_t row = 0; row < tile.rows; ++row) {
      const uint8_t* codes = tile.codes + row * tile.code_stride;
      T* x = static_cast<T*>(tile.wide) + row * tile.wide_stride;
      const float scale =
          LoadWide(Wide::kFloat32, tile.scales, tile.recipe.scaling == Scaling::kRow ? row : 0);
      const bool is_plain = scale >= ValueOfScale(kLeastScale) &&
                            scale <= ValueOfScale(kMostScale) &&
                            scale * limits.max <= LargestOf(kDType);
      const auto scales = [scale](int) HWY_ATTR { return hn::Set(df, scale); };
      const Products products = Products::Of(scale);
      for (int64_t at = 0; at < tile.columns; at += kStep) {
        FetchAhead(codes + at, kStep, kFetchDistance);
        if (HWY_UNLIKELY(!is_plain || !AreFinite(codes + at, limits))) {
          RareStep(codes + at, scales, x + at);
        } else if constexpr (kDType == Wide::kBFloat16) {
          products.Step(
              codes + at, [&](int) HWY_ATTR { return products.exponent; }, x + at, tile.streams);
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
