// Loads, stores and conversions on one vector. Highway includes this once for each target.
#if defined(GRAPHOPT_KERNELS_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_KERNELS_LANES_INL_H
#undef GRAPHOPT_KERNELS_LANES_INL_H
#else
#define GRAPHOPT_KERNELS_LANES_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "kernels/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::fp8::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<uint8_t> d8;
constexpr hn::ScalableTag<int16_t> d16;
constexpr hn::ScalableTag<uint16_t> du16;
constexpr hn::ScalableTag<int32_t> d32;
constexpr hn::ScalableTag<float> df;
using V8 = hn::Vec<decltype(d8)>;
using V16 = hn::Vec<decltype(d16)>;
using V32 = hn::Vec<decltype(d32)>;
using VF = hn::Vec<decltype(df)>;
constexpr int kLanes = hn::MaxLanes(d16);  // Of 16 bits. So a vector never straddles two blocks.
static_assert(kBlock % kLanes == 0);

// Highway's own conversions of float16 are exact only where the hardware does them.
constexpr bool kConvertsHalves = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

template <Wide kDType>
using Element = std::conditional_t<kDType == Wide::kFloat32, int32_t, int16_t>;

// The floats of kLanes elements.
struct Floats {
  VF low, high;
};

HWY_INLINE V16 Splat(int value) { return hn::Set(d16, static_cast<int16_t>(value)); }
HWY_INLINE V8 AsBytes(V16 lanes) { return hn::BitCast(d8, lanes); }
HWY_INLINE V16 Magnitude(V16 bits) { return hn::And(bits, Splat(0x7FFF)); }

template <class V>
HWY_INLINE V SubtractToZero(V a, V b) {
  const hn::DFromV<V> d;
  const hn::RebindToUnsigned<decltype(d)> du;
  return hn::BitCast(d, hn::SaturatedSub(hn::BitCast(du, a), hn::BitCast(du, b)));
}

HWY_INLINE V16 UpperHalves(V32 low, V32 high) {
  return hn::ConcatOdd(d16, hn::BitCast(d16, high), hn::BitCast(d16, low));
}
HWY_INLINE V16 LowerHalves(V32 low, V32 high) {
  return hn::ConcatEven(d16, hn::BitCast(d16, high), hn::BitCast(d16, low));
}

// Two vectors' lanes, saturated to bytes. x86 leaves them shuffled, and Highway 1.0 would sort them
// each time. Here `InOrder` does that once, after all the work on the bytes.
template <class Byte>
HWY_INLINE V8 PackBytes(V16 low, V16 high) {
  constexpr bool kIsSigned = std::is_signed_v<Byte>;
#if HWY_TARGET == HWY_AVX3
  return {kIsSigned ? _mm512_packs_epi16(low.raw, high.raw)
                    : _mm512_packus_epi16(low.raw, high.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {kIsSigned ? _mm256_packs_epi16(low.raw, high.raw)
                    : _mm256_packus_epi16(low.raw, high.raw)};
#else
  const hn::ScalableTag<std::conditional_t<kIsSigned, int8_t, uint8_t> > d;
  const hn::Half<decltype(d)> half;
  return hn::BitCast(d8, hn::Combine(d, hn::DemoteTo(half, high), hn::DemoteTo(half, low)));
#endif
}

HWY_INLINE V8 InOrder(V8 packed) {
#if HWY_TARGET == HWY_AVX3
  return {
      _mm512_maskz_permutexvar_epi64(0xFF, _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed.raw)};
#elif HWY_TARGET == HWY_AVX2
  return {_mm256_permute4x64_epi64(packed.raw, _MM_SHUFFLE(3, 1, 2, 0))};
#else
  return packed;
#endif
}

// The inverse, after which interleaving the bytes leaves them in order.
HWY_INLINE V8 AsIfPacked(V8 bytes) {
#if HWY_TARGET == HWY_AVX3
  return {
      _mm512_maskz_permutexvar_epi64(0xFF, _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), bytes.raw)};
#else
  return InOrder(bytes);
#endif
}

HWY_INLINE V16 PackInOrder(V32 low, V32 high) {
  return hn::BitCast(d16, InOrder(AsBytes(hn::ReorderDemote2To(d16, low, high))));
}

template <class D, class T>
HWY_INLINE void Put(hn::Vec<D> value, D d, T* to, bool streams) {
  streams ? hn::Stream(value, d, to) : hn::StoreU(value, d, to);
}

// `codes` gives the vector at an element of the step. No branch or store comes between the vectors,
// so their instructions can overlap.
template <class Codes>
HWY_INLINE void PutStep(uint8_t* to, bool streams, const Codes& codes) {
  constexpr int kCount = kStep / (2 * kLanes);
  V8 vectors[kCount];
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) vectors[i] = codes(2 * kLanes * i);
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) Put(vectors[i], d8, to + 2 * kLanes * i, streams);
}

// Minifloat::Decode. Read as if it were normal, a subnormal is halfway to the least normal number.
template <int kMantissa, int kBias>
HWY_INLINE VF DecodeMagnitude(V32 bits) {
  const VF normal = hn::BitCast(
      df, hn::Add(hn::ShiftLeft<23 - kMantissa>(bits), hn::Set(d32, (127 - kBias) << 23)));
  const VF least = hn::BitCast(df, hn::Set(d32, (128 - kBias) << 23));
  return hn::Min(normal, hn::MulSub(normal, hn::Set(df, 2), least));
}

HWY_INLINE VF LoadHalves(const int16_t* from) {
  if constexpr (kConvertsHalves) {
    const hn::Rebind<hwy::float16_t, decltype(df)> half;
    return hn::PromoteTo(df, hn::LoadU(half, reinterpret_cast<const hwy::float16_t*>(from)));
  }
  const V32 bits = hn::PromoteTo(d32, hn::LoadU(hn::Half<decltype(d16)>(), from));
  const V32 rest = hn::And(bits, hn::Set(d32, 0x7FFF));
  const V32 top =
      hn::IfThenElseZero(hn::Gt(rest, hn::Set(d32, 0x7BFF)), hn::Set(d32, kInfinityBits));
  return hn::CopySignToAbs(hn::Or(DecodeMagnitude<10, 15>(rest), hn::BitCast(df, top)),
                           hn::BitCast(df, bits));
}

// In the lower half of each lane. Adding a number whose last place is a half's does the rounding.
HWY_INLINE V32 RoundToHalves(VF x) {
  const V32 rest = hn::BitCast(d32, hn::Abs(x));
  const V32 exponent = hn::Max(hn::ShiftRight<23>(rest), hn::Set(d32, 113));
  const V32 magic = hn::Add(hn::ShiftLeft<23>(hn::Add(exponent, hn::Set(d32, 13))),
                            hn::ShiftLeft<10>(hn::Sub(exponent, hn::Set(d32, 113))));
  const V32 finite = hn::BitCast(d32, hn::Add(hn::Abs(x), hn::BitCast(df, magic)));
  const V32 other = hn::And(hn::ShiftRight<13>(rest), hn::Set(d32, 0x7FFF));
  const V32 sign = hn::And(hn::ShiftRight<16>(hn::BitCast(d32, x)), hn::Set(d32, 0x8000));
  return hn::Or(sign, hn::IfThenElse(hn::Lt(rest, hn::Set(d32, kInfinityBits)), finite, other));
}

// In the upper half of each lane.
HWY_INLINE V32 RoundToBFloats(VF x) {
  const V32 bits = hn::BitCast(d32, x);
  return hn::Add(hn::Add(bits, hn::Set(d32, 0x7FFF)),
                 hn::And(hn::ShiftRight<16>(bits), hn::Set(d32, 1)));
}

template <Wide kDType>
HWY_INLINE VF LoadFloat(const Element<kDType>* from) {
  if constexpr (kDType == Wide::kFloat32) {
    return hn::BitCast(df, hn::LoadU(d32, from));
  } else if constexpr (kDType == Wide::kFloat16) {
    return LoadHalves(from);
  } else {
    const V32 bits = hn::PromoteTo(d32, hn::LoadU(hn::Half<decltype(d16)>(), from));
    return hn::BitCast(df, hn::ShiftLeft<16>(bits));
  }
}

template <Wide kDType>
HWY_INLINE void StoreFloats(Floats x, Element<kDType>* to, bool streams) {
  if constexpr (kDType == Wide::kFloat32) {
    Put(hn::BitCast(d32, x.low), d32, to, streams);
    Put(hn::BitCast(d32, x.high), d32, to + kLanes / 2, streams);
  } else if constexpr (kDType == Wide::kBFloat16) {
    Put(UpperHalves(RoundToBFloats(x.low), RoundToBFloats(x.high)), d16, to, streams);
  } else if constexpr (kConvertsHalves) {
    const hn::Rebind<hwy::float16_t, decltype(df)> half;
    const hn::Half<decltype(d16)> bits;
    Put(hn::Combine(d16, hn::BitCast(bits, hn::DemoteTo(half, x.high)),
                    hn::BitCast(bits, hn::DemoteTo(half, x.low))),
        d16, to, streams);
  } else {
    Put(LowerHalves(RoundToHalves(x.low), RoundToHalves(x.high)), d16, to, streams);
  }
}

// A key is a bfloat16 whose last bit is set if any was dropped. It gives the scale and the code
// that the float would, so all dtypes go on in 16-bit lanes. That fails only for subnormal floats.
HWY_INLINE V16 ToKeys(VF low, VF high) {
  alignas(16) static constexpr uint8_t kLowerFirst[16] = {0, 1, 4, 5, 8,  9,  12, 13,
                                                          2, 3, 6, 7, 10, 11, 14, 15};
  const hn::ScalableTag<uint64_t> d;
  const auto halves = [&](VF x) HWY_ATTR {
    return hn::BitCast(d,
                       hn::TableLookupBytes(hn::BitCast(d8, x), hn::LoadDup128(d8, kLowerFirst)));
  };
  const auto a = halves(low), b = halves(high);
  const auto sticky = hn::Min(hn::BitCast(du16, hn::InterleaveLower(d, a, b)), hn::Set(du16, 1));
  const V8 upper = hn::BitCast(d8, hn::InterleaveUpper(d, a, b));
  return hn::BitCast(d16, InOrder(hn::Or(upper, hn::BitCast(d8, sticky))));
}

template <Wide kDType>
HWY_INLINE V16 LoadKeys(const Element<kDType>* from) {
  if constexpr (kDType == Wide::kBFloat16) return hn::LoadU(d16, from);
  return ToKeys(LoadFloat<kDType>(from), LoadFloat<kDType>(from + kLanes / 2));
}

constexpr int kInfinityKey = 0x7F80;

// These take packed codes, and the keys that they came from.
HWY_INLINE V8 WithSigns(V8 codes, V16 low, V16 high) {
  return hn::OrAnd(codes, PackBytes<int8_t>(low, high), hn::Set(d8, 0x80));
}

class Specials {
 public:
  HWY_INLINE explicit Specials(Limits limits) : max_code_(hn::Set(d8, limits.max_code)) {
    alignas(16) const uint8_t by_excess[16] = {0, 0, limits.infinity_code, 0, kNaNCode};
    by_excess_ = hn::LoadDup128(d8, by_excess);
  }

  HWY_INLINE V8 Clamp(V8 codes) const { return hn::Min(codes, max_code_); }

  // Gives infinities and NaNs their codes, which are above all the clamped ones.
  HWY_INLINE V8 Mark(V8 clamped, V16 low, V16 high) const {
    const V16 largest_finite = Splat(2 * (kInfinityKey - 1));
    const V8 excess = PackBytes<uint8_t>(SubtractToZero(hn::Add(low, low), largest_finite),
                                         SubtractToZero(hn::Add(high, high), largest_finite));
    return hn::Max(clamped, hn::TableLookupBytes(by_excess_, hn::Min(excess, hn::Set(d8, 4))));
  }

 private:
  V8 max_code_, by_excess_;
};

// Asks for the lines of `count` elements, `ahead` bytes further on. Any address will do.
template <class T>
HWY_INLINE void FetchAhead(const T* at, int count, int64_t ahead) {
  for (size_t byte = 0; byte < count * sizeof(T); byte += 64) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(at) + ahead + byte;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
}

}  // namespace graphopt::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
