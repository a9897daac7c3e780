// The arithmetic of the casts, one number at a time. It defines what every kernel must give, and
// compiles for the host and for CUDA.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>

#include "graphopt/cast_types.h"

namespace graphopt::fp8 {

template <class To, class From>
GRAPHOPT_HOST_DEVICE inline To Reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Magnitudes in a binary format with subnormals. What its top exponent means is the caller's
// affair.
struct Minifloat {
  int mantissa_bits, bias;

  // To nearest, and ties to even.
  GRAPHOPT_HOST_DEVICE uint32_t Encode(float magnitude) const {
    const int own = static_cast<int>(Reinterpret<uint32_t>(magnitude) >> 23) - 127;
    const int exponent = own > 1 - bias ? own : 1 - bias;
    const auto steps = static_cast<uint32_t>(rintf(ldexpf(magnitude, mantissa_bits - exponent)));
    return (static_cast<uint32_t>(exponent + bias - 1) << mantissa_bits) + steps;
  }
  GRAPHOPT_HOST_DEVICE float Decode(uint32_t bits) const {
    const int field = static_cast<int>(bits >> mantissa_bits), binades = field > 0 ? field - 1 : 0;
    const auto steps = static_cast<float>(bits - (binades << mantissa_bits));
    return ldexpf(steps, binades + 1 - bias - mantissa_bits);
  }
};

GRAPHOPT_HOST_DEVICE constexpr Minifloat MinifloatOf(Format format) {
  return format == Format::kE4M3 ? Minifloat{3, 7} : Minifloat{2, 15};
}

inline constexpr uint8_t kNaNCode = 0x7F, kNaNScale = 0xFF;
inline constexpr uint32_t kNaNBits = 0x7FC00000, kInfinityBits = 0x7F800000;

struct Limits {
  float max;
  uint8_t max_code;
  uint8_t infinity_code;  // That of NaN, if there is no other.
};

GRAPHOPT_HOST_DEVICE constexpr Limits LimitsOf(const Recipe& recipe) {
  if (recipe.format == Format::kE5M2) return {57344, 0x7B, 0x7C};
  return recipe.keeps_infinity ? Limits{416, 0x7D, 0x7E} : Limits{448, 0x7E, kNaNCode};
}

GRAPHOPT_HOST_DEVICE constexpr int BytesOf(Wide dtype) { return dtype == Wide::kFloat32 ? 4 : 2; }

GRAPHOPT_HOST_DEVICE constexpr float LargestOf(Wide dtype) {
  return dtype == Wide::kFloat32 ? FLT_MAX : dtype == Wide::kFloat16 ? 65504.0F : 0x1.FEp127F;
}

GRAPHOPT_HOST_DEVICE inline float HalfToFloat(uint32_t bits) {
  const uint32_t rest = bits & 0x7FFF;
  const uint32_t magnitude = rest < 0x7C00 ? Reinterpret<uint32_t>(Minifloat{10, 15}.Decode(rest))
                             : rest == 0x7C00 ? kInfinityBits
                                              : kNaNBits;
  return Reinterpret<float>(magnitude | (bits & 0x8000) << 16);
}

// `x` is within the dtype's range, or not finite.
GRAPHOPT_HOST_DEVICE inline uint16_t Narrow(Wide dtype, float x) {
  const uint32_t bits = Reinterpret<uint32_t>(x), rest = bits & 0x7FFFFFFF;
  const bool is_half = dtype == Wide::kFloat16;
  if (rest > kInfinityBits) return is_half ? 0x7E00 : 0x7FC0;
  const uint32_t sign = bits >> 16 & 0x8000;
  if (rest == kInfinityBits) return sign | (is_half ? 0x7C00 : 0x7F80);
  return sign | (is_half ? Minifloat{10, 15} : Minifloat{7, 127}).Encode(fabsf(x));
}

GRAPHOPT_HOST_DEVICE inline float LoadWide(Wide dtype, const void* data, int64_t index) {
  const char* at = static_cast<const char*>(data) + index * BytesOf(dtype);
  if (dtype == Wide::kFloat32) {
    float x;
    memcpy(&x, at, sizeof x);
    return x;
  }
  uint16_t bits;
  memcpy(&bits, at, sizeof bits);
  return dtype == Wide::kFloat16 ? HalfToFloat(bits) : Reinterpret<float>(uint32_t{bits} << 16);
}

GRAPHOPT_HOST_DEVICE inline void StoreWide(Wide dtype, void* data, int64_t index, float x) {
  char* at = static_cast<char*>(data) + index * BytesOf(dtype);
  if (dtype == Wide::kFloat32) {
    memcpy(at, &x, sizeof x);
  } else {
    const uint16_t bits = Narrow(dtype, x);
    memcpy(at, &bits, sizeof bits);
  }
}

// Infinities and NaNs count for nothing, so that they spoil no neighbour.
GRAPHOPT_HOST_DEVICE inline float FiniteMagnitude(float x) {
  return fabsf(x) <= FLT_MAX ? fabsf(x) : 0;
}

GRAPHOPT_HOST_DEVICE inline float FloatScale(const Recipe& recipe, float largest) {
  const float scale = largest / LimitsOf(recipe).max;
  return scale > FLT_MIN ? scale : FLT_MIN;
}

// Rounded up, it is the least power of two that clips nothing.
GRAPHOPT_HOST_DEVICE inline uint8_t BlockScale(const Recipe& recipe, float largest) {
  const auto own = Reinterpret<uint32_t>(largest),
             max = Reinterpret<uint32_t>(LimitsOf(recipe).max);
  const bool would_clip = (own & 0x7FFFFF) > (max & 0x7FFFFF);
  const int biased = static_cast<int>(own >> 23) - static_cast<int>(max >> 23) + 127 +
                     (would_clip && !recipe.floors ? 1 : 0);
  return biased > 0 ? biased : 0;
}

GRAPHOPT_HOST_DEVICE inline float ValueOfScale(uint8_t scale) {
  if (scale == kNaNScale) return Reinterpret<float>(kNaNBits);
  return scale == 0 ? 0x1p-127F : Reinterpret<float>(uint32_t{scale} << 23);
}

GRAPHOPT_HOST_DEVICE inline uint8_t Encode(const Recipe& recipe, float x, float scale) {
  const Limits limits = LimitsOf(recipe);
  const uint32_t bits = Reinterpret<uint32_t>(x), rest = bits & 0x7FFFFFFF, sign = bits >> 31 << 7;
  if (rest > kInfinityBits) return sign | kNaNCode;
  if (rest == kInfinityBits) return sign | limits.infinity_code;
  return sign | MinifloatOf(recipe.format).Encode(fminf(fabsf(x) / scale, limits.max));
}

// A finite code stays finite in `dtype`, even if it was rounded up past that dtype's largest
// number.
GRAPHOPT_HOST_DEVICE inline float Decode(const Recipe& recipe, uint8_t code, float scale,
                                         Wide dtype) {
  const Limits limits = LimitsOf(recipe);
  const uint8_t rest = code & 0x7F;
  const float product = MinifloatOf(recipe.format).Decode(rest) * (code & 0x80 ? -scale : scale);
  if (rest == kNaNCode || rest > limits.infinity_code || product != product) {
    return Reinterpret<float>(kNaNBits);
  }
  const float magnitude = rest == limits.infinity_code ? Reinterpret<float>(kInfinityBits)
                                                       : fminf(fabsf(product), LargestOf(dtype));
  return copysignf(magnitude, product);
}

}  // namespace graphopt::fp8
