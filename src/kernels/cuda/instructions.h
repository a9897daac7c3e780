// The GPU's instructions that the kernels use. On the host, each does what PTX's manual says of it,
// so that the kernels can be tested without a GPU.
#pragma once

#include <cstdlib>

#include "kernels/scalar.h"

#ifdef __CUDACC__
#define GRAPHOPT_INLINE __host__ __device__ __forceinline__
#else
#define GRAPHOPT_INLINE inline
#endif

#ifdef __CUDA_ARCH__
#define GRAPHOPT_UNROLL _Pragma("unroll")  // An array stays in registers only if its loops are.
#else
#define GRAPHOPT_UNROLL
#endif

namespace graphopt::fp8::cuda {

// Moved 16 bytes at a time, or all at once if there are fewer.
template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  uint32_t at[kCount];
};

template <int kCount>
GRAPHOPT_INLINE Words<kCount> Load(const void* from) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(from));
  return *static_cast<const Words<kCount>*>(from);
#else
  if (reinterpret_cast<uintptr_t>(from) % alignof(Words<kCount>) != 0) abort();  // As a GPU would.
  Words<kCount> words;
  memcpy(&words, from, sizeof words);
  return words;
#endif
}

template <int kCount>
GRAPHOPT_INLINE void Store(const Words<kCount>& words, void* to) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(to));
  *static_cast<Words<kCount>*>(to) = words;
#else
  if (reinterpret_cast<uintptr_t>(to) % alignof(Words<kCount>) != 0) abort();
  memcpy(to, &words, sizeof words);
#endif
}

// Raises a magnitude that many threads share. One thread speaks for those of its warp.
GRAPHOPT_INLINE void RaiseTo(uint32_t* shared, uint32_t magnitude) {
#ifdef __CUDA_ARCH__
  const unsigned peers = __match_any_sync(__activemask(), reinterpret_cast<uintptr_t>(shared));
  magnitude = __reduce_max_sync(peers, magnitude);
  const bool speaks = threadIdx.x % 32 == __ffs(peers) - 1;
  if (speaks && magnitude > *static_cast<volatile uint32_t*>(shared)) atomicMax(shared, magnitude);
#else
  if (magnitude > *shared) *shared = magnitude;
#endif
}

// Of each element in the word. NaN is the largest, and the signs that come out mean nothing.
template <Wide kDType>
GRAPHOPT_INLINE uint32_t MaxMagnitudes(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  if constexpr (kDType == Wide::kBFloat16) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (kDType == Wide::kFloat16) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.f32 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  const auto larger = [&](uint32_t mask) { return (a & mask) > (b & mask) ? a & mask : b & mask; };
  const bool is_one = kDType == Wide::kFloat32;
  return (is_one ? larger(0x7FFFFFFF) : larger(0x7FFF0000) | larger(0x7FFF)) |
         ((a ^ b) & (is_one ? 0x80000000 : 0x80008000));
#endif
}

// Neighbours in memory. In a word, the first lies in the lower half.
struct Pair {
  float first, second;
};

template <Wide kDType>
GRAPHOPT_INLINE Pair Unpack(uint32_t word) {
  if constexpr (kDType == Wide::kBFloat16) {
    return {Reinterpret<float>(word << 16), Reinterpret<float>(word & 0xFFFF0000)};
  } else {
#ifdef __CUDA_ARCH__
    Pair x;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(x.first), "=f"(x.second)
        : "r"(word));
    return x;
#else
    return {HalfToFloat(word & 0xFFFF), HalfToFloat(word >> 16)};
#endif
  }
}

template <Wide kDType>
GRAPHOPT_INLINE uint32_t Pack(Pair x) {
#ifdef __CUDA_ARCH__
  uint32_t word;
  if constexpr (kDType == Wide::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x.second), "f"(x.first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(x.second), "f"(x.first));
  }
  return word;
#else
  return Narrow(kDType, x.first) | uint32_t{Narrow(kDType, x.second)} << 16;
#endif
}

GRAPHOPT_INLINE Pair Multiply(Pair a, Pair b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
  asm("{ .reg .b64 a, b; mov.b64 a, {%0, %1}; mov.b64 b, {%2, %3}; mul.rn.f32x2 a, a, b;"
      " mov.b64 {%0, %1}, a; }"
      : "+f"(a.first), "+f"(a.second)
      : "f"(b.first), "f"(b.second));
  return a;
#else
  return {a.first * b.first, a.second * b.second};
#endif
}

// Two codes, from finite numbers. It saturates.
template <Format kFormat>
GRAPHOPT_INLINE uint32_t ToCodes(Pair x) {
#ifdef __CUDA_ARCH__
  uint16_t codes;
  if constexpr (kFormat == Format::kE4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(x.second), "f"(x.first));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(x.second), "f"(x.first));
  }
  return codes;
#else
  return Encode({kFormat}, x.first, 1) | Encode({kFormat}, x.second, 1) << 8;
#endif
}

// From two finite codes.
template <Format kFormat>
GRAPHOPT_INLINE Pair FromCodes(uint16_t codes) {
#ifdef __CUDA_ARCH__
  uint32_t halves;
  if constexpr (kFormat == Format::kE4M3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves) : "h"(codes));
  }
  return Unpack<Wide::kFloat16>(halves);
#else
  return {Decode({kFormat}, codes & 0xFF, 1, Wide::kFloat32),
          Decode({kFormat}, codes >> 8, 1, Wide::kFloat32)};
#endif
}

// The E8M0 byte of the least power of two that is no less than a finite magnitude.
GRAPHOPT_INLINE uint8_t CeilToScale(float x) {
#if defined(__CUDA_ARCH_SPECIFIC__) && __CUDA_ARCH__ >= 1000
  uint16_t scales;
  asm("cvt.rp.satfinite.ue8m0x2.f32 %0, %1, %1;" : "=h"(scales) : "f"(x));
  return static_cast<uint8_t>(scales);
#else
  return x <= 0x1p-127F ? 0 : (Reinterpret<uint32_t>(x) + 0x7FFFFF) >> 23;
#endif
}

}  // namespace graphopt::fp8::cuda
