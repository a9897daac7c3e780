#include "passes/quantize/fp8_codec.h"

#include <limits>

#include "ops/rules.h"
#include "passes/saved/padding.h"

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// With this many elements to a scale, the scales add 3% to the bytes.
constexpr double kMinElementsPerScale = 128;
constexpr int64_t kBlock = 32;
constexpr int kExponentBias = 127;

// In a format without an infinity the largest code stands for one, and finite values stop a code
// short.
struct Range {
  double max, infinity;
};

Range RangeOf(DType format) {
  switch (format) {
    case DType::kFloat8E4M3Fn:
      return {416, 448};
    case DType::kFloat8E4M3Fnuz:
      return {224, 240};
    case DType::kFloat8E5M2Fnuz:
      return {49152, 57344};
    default:
      return {57344, kInfinity};
  }
}

std::vector<int> AxesOfOneScale(const Type& type, Scaling scaling) {
  if (scaling == Scaling::kBlock) return {type.rank() - 1};
  std::vector<int> axes;
  double elements = 1;
  for (int axis = type.rank() - 1; axis >= 0; --axis) {
    if (scaling == Scaling::kRow && elements >= kMinElementsPerScale) break;
    if (!SurelyLessEqual(1, type.shape[axis]))
      GiveUp("axis {} may be empty, and has no maximum", axis);
    axes.insert(axes.begin(), axis);
    elements *= type.shape[axis].Estimate();
  }
  return axes;
}

// `values`, but infinite where `marks` has this magnitude: dividing by false is dividing by zero.
Term InfiniteWhere(const Term& values, const Term& marks, double magnitude) {
  return values / marks.Call("abs").Call("ne.Scalar", magnitude);
}

// Only finite elements count, so that an infinity or a NaN spoils no neighbour.
Term ScaleOf(const Term& x, Scaling scaling, double max) {
  const Term finite = x.Call("nan_to_num", 0.0, 0.0, 0.0).Call("abs");
  const Term largest = finite.Call("amax", Arg::List(AxesOfOneScale(x.type(), scaling)), true);
  return (largest.Cast(DType::kFloat32) / max)
      .Call("clamp_min", double{std::numeric_limits<float>::min()});
}

// Rounding up keeps the largest element from being clipped.
Term ToExponent(const Term& scale) {
  return (scale.Call("log2").Call("ceil") + kExponentBias).Cast(DType::kUInt8);
}

Term FromExponent(const Term& exponent) {
  return (exponent.Cast(DType::kFloat32) - kExponentBias).Call("exp2");
}

Term InBlocks(const Term& x) {
  const Term padded = PadToMultiple(x, x.type().rank() - 1, kBlock);
  Shape shape = padded.type().shape;
  shape.back() = ExactDiv(shape.back(), kBlock).value();
  shape.push_back(kBlock);
  return padded.Reshape(shape);
}

Term InRows(const Term& blocks, const Size& length) {
  Shape shape = blocks.type().shape;
  shape.pop_back();
  shape.back() *= kBlock;
  return Trim(blocks.Reshape(shape), static_cast<int>(shape.size()) - 1, length);
}

}  // namespace

Args Fp8Codec::Encode(const Term& x) const {
  const auto [max, infinity] = RangeOf(format);
  Args stored(1);
  Term in_range = x;
  if (scaling == Scaling::kNone) {
    in_range = InfiniteWhere(x.Call("clamp", -max, max), x, kInfinity);
  } else if (scaling == Scaling::kBlock) {
    const Term blocks = InBlocks(x), exponent = ToExponent(ScaleOf(blocks, scaling, max));
    in_range = InRows(blocks / FromExponent(exponent), x.type().shape.back());
    stored.push_back(exponent);
  } else {
    stored.push_back(ScaleOf(x, scaling, max));
    in_range = x / stored.back();
  }
  // What a cast makes of an overflow differs between formats, and between releases of PyTorch.
  if (infinity != kInfinity) in_range = in_range.Call("clamp", -infinity, infinity);
  stored.front() = in_range.Cast(format);
  return stored;
}

Term Fp8Codec::Decode(Builder& builder, const Args& stored, DType dtype) const {
  const Term codes =
      Term(builder, stored.front()).Cast(scaling == Scaling::kNone ? dtype : DType::kFloat32);
  Term x = codes;
  if (scaling != Scaling::kNone) {
    x = scaling == Scaling::kBlock
            ? InRows(InBlocks(x) * FromExponent({builder, stored.back()}), x.type().shape.back())
            : x * stored.back();
    x = x.Call("clamp", -LargestFinite(dtype),
               LargestFinite(dtype));  // It may have been rounded up.
  }
  return InfiniteWhere(x, codes, RangeOf(format).infinity).Cast(dtype);
}

}  // namespace graphopt
