#include "ops/tensor.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "ir/limits.h"

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

struct FloatFormat {
  int mantissa_bits;
  int min_exponent;  // Of the smallest normal number.
  double max;
  double overflow;
};

double RoundToFormat(double value, const FloatFormat& format) {
  if (std::isnan(value) || value == 0) return value;
  if (std::isfinite(value)) {
    const int last_place = std::max(std::ilogb(value), format.min_exponent) - format.mantissa_bits;
    value = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  }
  return std::abs(value) > format.max ? std::copysign(format.overflow, value) : value;
}

template <class Int>
double Wrap(double value) {
  // PyTorch leaves this undefined. Programs that do it, as T5 does, then mask the result out.
  if (!std::isfinite(value)) return 0;
  if (!(std::abs(value) <= 0x1p53)) GiveUp("the integer {} is beyond the evaluator's range", value);
  return static_cast<double>(static_cast<Int>(static_cast<int64_t>(value)));
}

// Calls `visit` with each element's place in storage, in row-major order.
template <class Visit>
void ForEachOffset(const Tensor& tensor, const Visit& visit) {
  Dims index(tensor.shape.size());
  int64_t offset = tensor.offset;
  for (int64_t left = CountElements(tensor.shape); left > 0; --left) {
    visit(offset);
    for (size_t axis = index.size(); axis-- > 0;) {
      offset += tensor.strides[axis];
      if (++index[axis] < tensor.shape[axis]) break;
      offset -= tensor.strides[axis] * std::exchange(index[axis], 0);
    }
  }
}

}  // namespace

Dims ToDims(const Shape& sizes) {
  Dims dims;
  for (const Size& size : sizes) dims.push_back(size.constant());
  return dims;
}

int64_t CountElements(absl::Span<const int64_t> shape) {
  const int64_t count = Product(Shape(shape.begin(), shape.end())).constant();
  if (count > kMaxElements) GiveUp("a tensor has over {} elements", kMaxElements);
  return count;
}

double RoundTo(DType dtype, double value) {
  switch (dtype) {
    case DType::kBool:
      return value != 0 ? 1 : 0;
    case DType::kUInt8:
      return Wrap<uint8_t>(value);
    case DType::kUInt16:
      return Wrap<uint16_t>(value);
    case DType::kUInt32:
      return Wrap<uint32_t>(value);
    case DType::kInt8:
      return Wrap<int8_t>(value);
    case DType::kInt16:
      return Wrap<int16_t>(value);
    case DType::kInt32:
      return Wrap<int32_t>(value);
    case DType::kInt64:
      return Wrap<int64_t>(value);
    case DType::kFloat8E4M3Fn:
      return RoundToFormat(value, {3, -6, 448, 448});
    case DType::kFloat8E5M2:
      return RoundToFormat(value, {2, -14, 57344, kInfinity});
    case DType::kFloat8E4M3Fnuz:
      return RoundToFormat(value, {3, -7, 240, kNaN}) + 0.0;  // Adding zero clears a zero's sign.
    case DType::kFloat8E5M2Fnuz:
      return RoundToFormat(value, {2, -15, 57344, kNaN}) + 0.0;
    case DType::kFloat8E8M0Fnu:  // It has no zero, no sign and no infinity, and ties go up.
      return !(std::abs(value) < 0x1.8p127) ? kNaN
             : std::abs(value) <= 0x1p-127  ? 0x1p-127
                                            : std::ldexp(1, std::ilogb(value / 0.75));
    case DType::kFloat16:
      return RoundToFormat(value, {10, -14, 65504, kInfinity});
    case DType::kBFloat16:
      return RoundToFormat(value, {7, -126, 0x1.FEp127, kInfinity});
    case DType::kFloat32:
      return static_cast<float>(value);
    case DType::kFloat64:
      return value;
    default:
      GiveUp("the evaluator has no {} tensors", Name(dtype));
  }
}

Tensor Tensor::Allocate(const Type& type) {
  Tensor tensor{.dtype = type.dtype, .shape = ToDims(type.shape), .strides = ToDims(type.strides)};
  Size extent = 1;
  for (int axis = 0; axis < type.rank(); ++axis)
    extent += (type.shape[axis] - 1) * type.strides[axis];
  const bool is_empty = CountElements(tensor.shape) == 0;
  tensor.storage = std::make_shared<Elements>(is_empty ? 0 : CountElements({extent.constant()}));
  return tensor;
}

Elements Tensor::Read() const {
  Elements elements;
  elements.reserve(CountElements(shape));
  ForEachOffset(*this, [&](int64_t at) { elements.push_back(storage->at(at)); });
  return elements;
}

void Tensor::Write(const Elements& elements) const {
  size_t next = 0;
  ForEachOffset(*this, [&](int64_t at) { storage->at(at) = RoundTo(dtype, elements.at(next++)); });
}

Tensor Tensor::BroadcastTo(const Dims& target) const {
  Tensor view = *this;
  view.shape = target;
  view.strides.assign(target.size(), 0);
  for (size_t back = 1; back <= shape.size(); ++back) {
    const size_t axis = shape.size() - back;
    if (shape[axis] != 1) view.strides.at(target.size() - back) = strides[axis];
  }
  return view;
}

Tensor Tensor::Permute(const std::vector<int>& order) const {
  Tensor view = *this;
  for (size_t axis = 0; axis < order.size(); ++axis) {
    view.shape[axis] = shape[order[axis]];
    view.strides[axis] = strides[order[axis]];
  }
  return view;
}

Tensor Tensor::Narrow(int axis, int64_t start, int64_t length) const {
  Tensor view = *this;
  view.shape[axis] = length;
  view.offset += start * strides[axis];
  return view;
}

Tensor Evaluation::data(const Arg& arg) const {
  if (arg.is<Ref>() && scope().type(arg.get<Ref>()).is_tensor()) {
    return machine_.data(arg.get<Ref>());
  }
  const double number = ToNumber(arg.is<Ref>() ? Arg(scope().size(arg)) : arg);
  return {.storage = std::make_shared<Elements>(1, number), .dtype = DType::kFloat64};
}

}  // namespace graphopt
