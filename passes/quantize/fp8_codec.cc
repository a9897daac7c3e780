#include "passes/quantize/fp8_codec.h"

#include <limits>

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kE5M2Max = 57344;
// e4m3fn has no infinity, so its largest code stands for one, and finite values stop a code short.
constexpr double kE4M3Infinity = 448;
constexpr double kE4M3Max = 416;
// With this many elements to a scale, the scales add 3% to the bytes.
constexpr double kMinElementsPerScale = 128;

// Whole rows share a scale; short rows share one with their neighbours.
std::vector<int> AxesOfOneScale(const Type& type) {
  std::vector<int> axes;
  double elements = 1;
  for (int axis = type.rank() - 1; axis >= 0 && elements < kMinElementsPerScale; --axis) {
    if (!SurelyLessEqual(1, type.shape[axis]))
      GiveUp("axis {} may be empty, and has no maximum", axis);
    axes.insert(axes.begin(), axis);
    elements *= type.shape[axis].Estimate();
  }
  return axes;
}

// `values`, but infinite where `marks` has this magnitude: dividing by false is dividing by zero.
Arg InfiniteWhere(Builder& builder, const Arg& values, const Arg& marks, double magnitude) {
  const Arg is_finite = builder.Emit("ne.Scalar", {builder.Emit("abs", {marks}), magnitude});
  return builder.Emit("div.Tensor", {values, is_finite});
}

// Only finite elements count, so that an infinity or a NaN spoils no neighbour.
Arg ScaleOf(Builder& builder, const Arg& x, double max) {
  const Arg finite = builder.Emit("abs", {builder.Emit("nan_to_num", {x, 0.0, 0.0, 0.0})});
  const Arg largest =
      builder.Emit("amax", {finite, Arg::List(AxesOfOneScale(builder.tensor(x))), true});
  const Arg scale = builder.Emit("div.Tensor", {builder.Cast(largest, DType::kFloat32), max});
  return builder.Emit("clamp_min", {scale, double{std::numeric_limits<float>::min()}});
}

}  // namespace

Args Fp8Codec::Encode(Builder& builder, const Arg& x) const {
  const bool is_e4m3 = format == DType::kFloat8E4M3Fn;
  const double max = is_e4m3 ? kE4M3Max : kE5M2Max;
  Args stored(1);
  Arg in_range;
  if (is_scaled) {
    stored.push_back(ScaleOf(builder, x, max));
    in_range = builder.Emit("div.Tensor", {x, stored.back()});
  } else {
    in_range = InfiniteWhere(builder, builder.Emit("clamp", {x, -max, max}), x, kInfinity);
  }
  // What a cast makes of an overflow differs between releases of PyTorch.
  if (is_e4m3) in_range = builder.Emit("clamp", {in_range, -kE4M3Infinity, kE4M3Infinity});
  stored.front() = builder.Cast(in_range, format);
  return stored;
}

Arg Fp8Codec::Decode(Builder& builder, const Args& stored, DType dtype) const {
  Arg x = builder.Cast(stored.front(), is_scaled ? DType::kFloat32 : dtype);
  if (format == DType::kFloat8E4M3Fn) x = InfiniteWhere(builder, x, x, kE4M3Infinity);
  if (is_scaled) x = builder.Emit("mul.Tensor", {x, stored.back()});
  return builder.Cast(x, dtype);
}

}  // namespace graphopt
