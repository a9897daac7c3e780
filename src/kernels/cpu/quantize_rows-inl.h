// Quantizes a tile under float scales. Highway includes this once for each target.
#if defined(GRAPHOPT_KERNELS_QUANTIZE_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_KERNELS_QUANTIZE_ROWS_INL_H
#undef GRAPHOPT_KERNELS_QUANTIZE_ROWS_INL_H
#else
#define GRAPHOPT_KERNELS_QUANTIZE_ROWS_INL_H
#endif

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::fp8::HWY_NAMESPACE {

// The greatest of a run's magnitudes as integers, with `bias` added to each. It reads both halves
// at once, since memory serves two streams faster than one.
template <class T>
HWY_INLINE T GreatestBits(const T* x, int64_t count, T bias) {
  constexpr hn::ScalableTag<T> d;
  const auto at = [&](int64_t i) HWY_ATTR {
    return hn::Add(hn::And(hn::LoadU(d, x + i), hn::Set(d, hwy::LimitsMax<T>())), hn::Set(d, bias));
  };
  auto greatest = hn::Set(d, bias);
  for (int64_t i = 0; i < count / 2; i += kStep / 2) {
#pragma GCC unroll 8
    for (size_t j = 0; j < kStep / 2; j += hn::MaxLanes(d))
      greatest = hn::Max(greatest, hn::Max(at(i + j), at(count / 2 + i + j)));
  }
  return hn::GetLane(hn::MaxOfLanes(d, greatest));
}

template <Wide kDType>
HWY_INLINE Extent MeasureRow(const Tile& tile, int64_t row) {
  using T = Element<kDType>;
  // Adding one to its exponent makes an infinity or a NaN negative.
  constexpr T kUnit = kDType == Wide::kFloat32 ? 1 << 23 : kDType == Wide::kFloat16 ? 1 << 10 : 128;
  const T* x = static_cast<const T*>(tile.wide) + row * tile.wide_stride;
  T bits = GreatestBits<T>(x, tile.columns, 0);
  const bool is_finite = bits <= hwy::LimitsMax<T>() - kUnit;
  if (!is_finite) bits = GreatestBits(x, tile.columns, kUnit) - kUnit;
  return {LoadWide(kDType, &bits, 0), is_finite};
}

template <Wide kDType>
Extent MeasureTile(const Tile& tile) {
  Extent all;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Extent own = MeasureRow<kDType>(tile, row);
    all = {HWY_MAX(all.largest, own.largest), all.is_finite && own.is_finite};
  }
  return all;
}

// It rounds the quotients by adding floats to them, so subnormal codes cost nothing more.
template <Wide kDType, Format kFormat>
class RowQuantizer {
  using T = Element<kDType>;
  static constexpr int kMantissa = MinifloatOf(kFormat).mantissa_bits;
  static constexpr int kLeastExponent = 128 - MinifloatOf(kFormat).bias;  // Of a code as a float.
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr int kFetchDistance = 4096;  // In elements.

 public:
  explicit RowQuantizer(const Tile& tile) : tile_(tile) {}

  HWY_NOINLINE HWY_FLATTEN void Run() const {
    Scale next = ScaleOf(0);
    for (int64_t row = 0; row < tile_.rows; ++row) {
      const auto [scale, is_finite] = next;
      // A scale is a long chain of steps, which a short row would otherwise wait for.
      if (row + 1 < tile_.rows) next = ScaleOf(row + 1);
      if (!is_finite) {
        Encode<false>(row, Divisor{hn::Set(df, scale)});
      } else if (kDType == Wide::kFloat32 || scale > Reciprocal::kMostScale) {
        Encode<true>(row, Divisor{hn::Set(df, scale)});
      } else {
        Encode<true>(row, Reciprocal::Of(scale));
      }
    }
  }

 private:
  struct Scale {
    float value;
    bool is_finite;  // Whether all the elements are.
  };

  HWY_INLINE Scale ScaleOf(int64_t row) const {
    if (tile_.recipe.scaling == Scaling::kTensor)
      return {LoadWide(Wide::kFloat32, tile_.scales, 0), tile_.is_finite};
    const Extent extent = MeasureRow<kDType>(tile_, row);
    const float scale = FloatScale(tile_.recipe, extent.largest);
    StoreWide(Wide::kFloat32, tile_.scales, row, scale);
    return {scale, extent.is_finite};
  }

  struct Divisor {
    VF scale;

    HWY_INLINE VF Divide(VF x) const { return hn::Div(x, scale); }
  };

  // It gives the codes that division does, where an element and the largest have 11 bits at most.
  // `high` has 13, so its product is exact. The sum is then off by 2^-34 of itself before it is
  // rounded, which is too little to change whether it is a tie between two codes.
  struct Reciprocal {
    static constexpr float kMostScale = 0x1p64F;  // So that `low` is not subnormal.
    VF high, low;

    static HWY_INLINE Reciprocal Of(float scale) {
      const double whole = 1.0 / scale;
      const auto high = Reinterpret<double>(Reinterpret<uint64_t>(whole) >> 40 << 40);
      return {hn::Set(df, static_cast<float>(high)), hn::Set(df, static_cast<float>(whole - high))};
    }
    HWY_INLINE VF Divide(VF x) const { return hn::MulAdd(x, high, hn::Mul(x, low)); }
  };

  // Returns the code, shifted left by 7 - kMantissa. Adding a float whose last place is the code's
  // rounds the magnitude, and leaves a count of such places in the sum's lower half. Its upper half
  // has the exponent, whose bias `rounder` has taken from the count in advance.
  static HWY_INLINE V32 Round(VF magnitude) {
    constexpr int kBias = (kLeastExponent + kDropped) << kMantissa;
    const VF rounder = hn::BitCast(df, hn::Set(d32, (127 + kDropped) << 23 | (-kBias & 0xFFFF)));
    const V32 binade = hn::Max(hn::And(hn::BitCast(d32, magnitude), hn::Set(d32, kInfinityBits)),
                               hn::Set(d32, kLeastExponent << 23));
    const VF sum = hn::MulAdd(hn::BitCast(df, binade), rounder, magnitude);
    const V16 weights = hn::BitCast(d16, hn::Set(d32, 1 << 16 | 1 << (7 - kMantissa)));
    V32 rest = hn::Zero(d32);
    const V32 some =
        hn::ReorderWidenMulAccumulate(d32, hn::BitCast(d16, sum), weights, hn::Zero(d32), rest);
    return hn::RearrangeToOddPlusEven(some, rest);
  }

  template <class Divider>
  static HWY_INLINE V16 LoadCodes(const T* x, const Divider& divider) {
    const auto code = [&](auto magnitude)
                          HWY_ATTR { return Round(divider.Divide(hn::BitCast(df, magnitude))); };
    if constexpr (kDType == Wide::kBFloat16) {  // Packing undoes the order that this widens in.
      const V16 bits = Magnitude(hn::LoadU(d16, x)), zero = hn::Zero(d16);
      return hn::ShiftRight<7 - kMantissa>(
          hn::ReorderDemote2To(d16, code(hn::InterleaveLower(d16, zero, bits)),
                               code(hn::InterleaveUpper(d16, zero, bits))));
    }
    return hn::ShiftRight<7 - kMantissa>(PackInOrder(
        code(hn::Abs(LoadFloat<kDType>(x))), code(hn::Abs(LoadFloat<kDType>(x + kLanes / 2)))));
  }

  // Only the sign of each lane means anything.
  static HWY_INLINE V16 LoadSigns(const T* x) {
    if constexpr (kDType == Wide::kFloat32) {
      return PackInOrder(hn::LoadU(d32, x), hn::LoadU(d32, x + kLanes / 2));
    } else {
      return hn::LoadU(d16, x);
    }
  }

  // No finite element needs clamping, since the scale is that of the largest.
  template <bool kAllFinite, class Divider>
  HWY_INLINE void Encode(int64_t row, const Divider divider) const {
    const Tile tile = tile_;
    const T* x = static_cast<const T*>(tile.wide) + row * tile.wide_stride;
    uint8_t* codes = tile.codes + row * tile.code_stride;
    const bool by_rows = tile.recipe.scaling == Scaling::kRow;
    const int64_t ahead = HWY_MAX(by_rows ? 2 * tile.wide_stride : 0, kFetchDistance) * sizeof(T);
    const Specials specials(LimitsOf(tile.recipe));
    for (int64_t at = 0; at < tile.columns; at += kStep) {
      FetchAhead(x + at, kStep, ahead);
      PutStep(codes + at, tile.streams, [&](int i) HWY_ATTR {
        const T *low = x + at + i, *high = low + kLanes;
        V8 code = PackBytes<uint8_t>(LoadCodes(low, divider), LoadCodes(high, divider));
        if constexpr (!kAllFinite)
          code = specials.Mark(specials.Clamp(code), LoadKeys<kDType>(low), LoadKeys<kDType>(high));
        return InOrder(WithSigns(code, LoadSigns(low), LoadSigns(high)));
      });
    }
  }

  const Tile& tile_;
};

}  // namespace graphopt::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
