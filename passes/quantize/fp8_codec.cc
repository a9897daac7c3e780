#include "passes/quantize/fp8_codec.h"

#include <limits>

#include "ops/entries/common/lanes.h"
#include "ops/rules.h"
#include "passes/memory/padding.h"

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

Term ScaleFor(const Term& x, const std::vector<int>& axes, double max) {
  const Term largest = x.Call("abs").Call("amax", Arg::List(axes), true);
  return (largest.Cast(DType::kFloat32) / max)
      .Call("clamp_min", double{std::numeric_limits<float>::min()});
}

// Only finite elements count, so that an infinity or a NaN spoils no neighbour.
Term ScaleOf(const Term& x, const std::vector<int>& axes, double max) {
  return ScaleFor(x.Call("nan_to_num", 0.0, 0.0, 0.0), axes, max);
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

bool RunsKernels(const Fp8Codec& codec, const Type& wide) {
  return codec.uses_kernels && wide.device == "cpu" && codec.scaling != Scaling::kNone &&
         (codec.format == DType::kFloat8E4M3Fn || codec.format == DType::kFloat8E5M2);
}

std::string KernelFormat(const Fp8Codec& codec) {
  if (codec.scaling != Scaling::kBlock) return std::string(ShortName(codec.format));
  return codec.format == DType::kFloat8E5M2 ? "mxfp8_e5m2" : "mxfp8_e4m3";
}

std::string KernelScaling(Scaling scaling) {
  return scaling == Scaling::kTensor ? "tensor" : "row";
}

// The views between a tensor and the rows that the kernels scale. Those follow its order in memory,
// so that neither cast has to copy, and it comes back with the strides that it had.
class KernelRows {
 public:
  KernelRows(const Type& wide, Scaling scaling) : order_(AxisRange(0, wide.rank())) {
    const std::optional<std::vector<int>> dense = DenseOrder(wide);
    if (dense && (scaling != Scaling::kBlock || dense->back() == order_.back())) order_ = *dense;
    for (const int axis : order_) permuted_.push_back(wide.shape[axis]);
    merged_ = permuted_;
    while (scaling == Scaling::kRow && merged_.size() > 1 &&
           merged_.back().Estimate() < kMinElementsPerScale) {
      merged_.end()[-2] *= merged_.back();
      merged_.pop_back();
    }
  }

  Term From(const Term& x) const {
    return Term(x.builder(), x.builder().Permute(x, order_)).Reshape(merged_);
  }
  Term Back(const Term& rows) const {
    std::vector<int> inverse(order_.size());
    for (size_t i = 0; i < order_.size(); ++i) inverse[order_[i]] = static_cast<int>(i);
    return {rows.builder(), rows.builder().Permute(rows.Reshape(permuted_), inverse)};
  }

 private:
  std::vector<int> order_;
  Shape permuted_, merged_;
};

Args CallKernel(const Fp8Codec& codec, const Term& rows, bool keeps_infinity) {
  const Term results = rows.Call("graphopt.quantize", KernelFormat(codec),
                                 KernelScaling(codec.scaling), /*floor=*/false,
                                 /*swizzled=*/false, keeps_infinity);
  return {results.items().begin(), results.items().end()};
}

}  // namespace

Args Fp8Codec::Encode(const Term& x) const {
  if (RunsKernels(*this, x.type())) {
    const KernelRows rows(x.type(), scaling);
    Args stored = CallKernel(*this, rows.From(x), /*keeps_infinity=*/true);
    stored.front() = rows.Back({x.builder(), stored.front()});
    return stored;
  }
  const auto [max, infinity] = RangeOf(format);
  Args stored(1);
  Term in_range = x;
  if (scaling == Scaling::kNone) {
    in_range = InfiniteWhere(x.Call("clamp", -max, max), x, kInfinity);
  } else if (scaling == Scaling::kBlock) {
    const Term blocks = InBlocks(x);
    const Term exponent = ToExponent(ScaleOf(blocks, {blocks.type().rank() - 1}, max));
    in_range = InRows(blocks / FromExponent(exponent), x.type().shape.back());
    stored.push_back(exponent);
  } else {
    stored.push_back(ScaleOf(x, AxesOfOneScale(x.type(), scaling), max));
    in_range = x / stored.back();
  }
  // What a cast makes of an overflow differs between formats, and between releases of PyTorch.
  if (infinity != kInfinity) in_range = in_range.Call("clamp", -infinity, infinity);
  stored.front() = in_range.Cast(format);
  return stored;
}

Term Fp8Codec::Decode(Builder& builder, const Args& stored, const Type& wide) const {
  const DType dtype = wide.dtype;
  if (RunsKernels(*this, wide)) {
    const KernelRows rows(wide, scaling);
    return rows.Back(rows.From({builder, stored.front()})
                         .Call("graphopt.dequantize", stored.back(), dtype, KernelScaling(scaling),
                               /*swizzled=*/false, /*keeps_infinity=*/true));
  }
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

Args Fp8Codec::EncodeOperand(const Term& matrix) const {
  if (RunsKernels(*this, matrix.type())) return CallKernel(*this, matrix, /*keeps_infinity=*/false);
  const Range range = RangeOf(format);
  const Term x = matrix.type().is_contiguous() ? matrix : matrix.Call("contiguous");
  // An infinity makes its row's scale one too, and the quotient of the two is NaN.
  const Term scale = ScaleFor(x, {1}, range.infinity == kInfinity ? range.max : range.infinity);
  return {(x / scale).Cast(format), scale};
}

}  // namespace graphopt
