// Each Function, on one vector. Highway includes this once for each target.
#if defined(GRAPHOPT_TILES_FUNCTIONS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRAPHOPT_TILES_FUNCTIONS_INL_H
#undef GRAPHOPT_TILES_FUNCTIONS_INL_H
#else
#define GRAPHOPT_TILES_FUNCTIONS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <limits>
#include <numbers>

#include "kernels/tiles/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::tiles::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> df;
constexpr hn::RebindToSigned<decltype(df)> di;
using Vector = hn::Vec<decltype(df)>;
constexpr int kLanes = hn::MaxLanes(df);
constexpr int kVectorsInChunk = kChunk / kLanes;
// Kernels work on this many vectors of an element at once: four, or the whole tile if that is less.
constexpr int kVectorsAtOnce = HWY_MIN(4, kRows / kLanes);
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector Splat(float value) { return hn::Set(df, value); }
// Only x86's maximum and minimum give their second operand for a NaN, and for either zero.
HWY_INLINE Vector Relu(Vector x, Vector zero) {
  return HWY_ARCH_X86 ? hn::Max(zero, x) : hn::IfThenZeroElse(hn::Lt(x, zero), x);
}

// Highway's functions take finite operands in a range, so these add the rest.
HWY_INLINE Vector KeepNan(Vector x, Vector y) { return hn::IfThenElse(hn::Eq(x, x), y, x); }

HWY_INLINE Vector Clamp(Vector x, float low, float high) {
  const Vector clamped = hn::Min(Splat(high), hn::Max(Splat(low), x));
  return HWY_ARCH_X86 ? clamped : KeepNan(x, clamped);
}

// An exponential is `fraction` times two to the power in the low bits of `exponent`.
struct Power {
  Vector fraction;
  hn::Vec<decltype(di)> exponent;
};

HWY_INLINE Power SplitExp(Vector x) {
  // Adding this leaves the nearest integer in the low bits.
  const Vector shifter = Splat(0x1.8p23F);
  const Vector shifted = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), shifter);
  const Vector whole = hn::Sub(shifted, shifter);
  Vector rest = hn::NegMulAdd(whole, Splat(0x1.62ep-1F), x);
  rest = hn::NegMulAdd(whole, Splat(static_cast<float>(std::numbers::ln2 - 0x1.62ep-1)), rest);
  // The polynomial with the least relative error, which is 1e-7.
  Vector fraction = Splat(0.00829028338F);
  GRAPHOPT_UNROLL for (const float term :
                       {0.0418980978F, 0.166676372F, 0.499991477F, 0.999999702F, 1.0F}) {
    fraction = hn::MulAdd(fraction, rest, Splat(term));
  }
  return {fraction, hn::BitCast(di, shifted)};
}

HWY_INLINE Vector PowerOfTwo(hn::Vec<decltype(di)> exponent) {
  return hn::BitCast(df, hn::ShiftLeft<23>(hn::Add(exponent, hn::Set(di, 127))));
}

// Two factors reach the subnormal numbers and infinity.
HWY_INLINE Vector Exp(Vector x) {
  const auto [fraction, exponent] = SplitExp(Clamp(x, -105, 89));
  const auto half = hn::ShiftRight<1>(exponent);
  return hn::Mul(hn::Mul(fraction, PowerOfTwo(half)), PowerOfTwo(hn::Sub(exponent, half)));
}

HWY_INLINE Vector Expm1(Vector x) {
  const Vector small = hn::Expm1(df, Clamp(x, -1, 1));
  return hn::IfThenElse(hn::Lt(hn::Abs(x), Splat(1)), small, hn::Sub(Exp(x), Splat(1)));
}

// `y` is a logarithm of `x` that has its pole at `pole`.
HWY_INLINE Vector WithPole(Vector x, Vector y, float pole) {
  y = hn::IfThenElse(hn::Eq(x, Splat(kInfinity)), x, y);
  y = hn::IfThenElse(hn::Gt(x, Splat(pole)), y, Splat(std::numeric_limits<float>::quiet_NaN()));
  return hn::IfThenElse(hn::Eq(x, Splat(pole)), Splat(-kInfinity), y);
}

// Its exponential need not be right where one swamps it, or where the result is subnormal.
HWY_INLINE Vector Sigmoid(Vector x) {
  const auto [fraction, exponent] = SplitExp(Clamp(hn::Neg(x), -80, 89));
  return hn::Div(Splat(1), hn::MulAdd(fraction, PowerOfTwo(exponent), Splat(1)));
}

// Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7.
HWY_INLINE Vector Erf(Vector x) {
  const Vector t = hn::Div(Splat(1), hn::MulAdd(Splat(0.3275911F), hn::Abs(x), Splat(1)));
  Vector sum = Splat(1.061405429F);
  GRAPHOPT_UNROLL for (const float term :
                       {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    sum = hn::MulAdd(sum, t, Splat(term));
  }
  const Vector tail = hn::Mul(hn::Mul(sum, t), Exp(hn::Neg(hn::Mul(x, x))));
  return hn::CopySign(hn::Sub(Splat(1), tail), x);
}

HWY_INLINE Vector RoundToBFloat16(Vector x) {
  const hn::RebindToUnsigned<decltype(df)> du;
  const auto bits = hn::BitCast(du, x);
  const auto half = hn::Add(hn::Set(du, 0x7FFF), hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1)));
  return KeepNan(x, hn::BitCast(df, hn::And(hn::Add(bits, half), hn::Set(du, 0xFFFF0000))));
}

template <Function kFunction>
HWY_INLINE Vector Apply(Vector a, Vector b, Vector c) {
  const Vector one = Splat(1);
  switch (kFunction) {
    case Function::kCopy:
      return a;
    case Function::kRelu:
      return Relu(a, Splat(0));
    case Function::kAbs:
      return hn::Abs(a);
    case Function::kSqrt:
      return hn::Sqrt(a);
    case Function::kRsqrt:
      return hn::Div(one, hn::Sqrt(a));
    case Function::kExp:
      return Exp(a);
    case Function::kExpm1:
      return Expm1(a);
    case Function::kLog:
      return WithPole(a, hn::Log(df, a), 0);
    case Function::kLog1p:
      return WithPole(a, hn::Log1p(df, a), -1);
    case Function::kTanh:
      return KeepNan(a, hn::Tanh(df, Clamp(a, -10, 10)));
    case Function::kSigmoid:
      return Sigmoid(a);
    case Function::kErf:
      return Erf(a);
    case Function::kRoundToBFloat16:
      return RoundToBFloat16(a);
    case Function::kAdd:
      return hn::Add(a, b);
    case Function::kSub:
      return hn::Sub(a, b);
    case Function::kMul:
      return hn::Mul(a, b);
    case Function::kDiv:
      return hn::Div(a, b);
    case Function::kMax:
      return KeepNan(b, hn::IfThenElse(hn::Lt(a, b), b, a));
    case Function::kMin:
      return KeepNan(b, hn::IfThenElse(hn::Lt(b, a), b, a));
    case Function::kLess:
      return hn::IfThenElseZero(hn::Lt(a, b), one);
    case Function::kLessEqual:
      return hn::IfThenElseZero(hn::Le(a, b), one);
    case Function::kEqual:
      return hn::IfThenElseZero(hn::Eq(a, b), one);
    case Function::kMulAdd:
      return hn::MulAdd(a, b, c);
    case Function::kSelect:
      return hn::IfThenElse(hn::Eq(a, Splat(0)), c, b);
    case Function::kZeroIfAtMost:
      return hn::IfThenZeroElse(hn::Le(b, c), a);
  }
}

}  // namespace graphopt::tiles::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
