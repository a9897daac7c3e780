#include "ir/type.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

namespace graphopt {
namespace {

bool IsEmpty(const Shape& shape) { return std::ranges::find(shape, Size(0)) != shape.end(); }

Size AtLeastOne(const Size& size) { return size == 0 ? 1 : size; }

}  // namespace

Type Type::Tensor(DType dtype, Shape shape, std::string device) {
  Shape strides = ContiguousStrides(shape);
  return {.kind = Kind::kTensor,
          .dtype = dtype,
          .shape = std::move(shape),
          .strides = std::move(strides),
          .device = std::move(device)};
}

double Type::bytes() const {
  if (!is_tensor()) return 0;
  double bytes = ByteWidth(dtype);
  for (const Size& size : shape) bytes *= size.Estimate();
  return bytes;
}

bool Type::is_contiguous() const {
  Size stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != stride) return IsEmpty(shape);
    if (axis > 0) stride *= AtLeastOne(shape[axis]);
  }
  return true;
}

Shape ContiguousStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * AtLeastOne(shape[axis - 1]);
  }
  return strides;
}

Shape StridesInOrder(const Shape& shape, const std::vector<int>& order) {
  Shape strides(shape.size());
  Size stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= AtLeastOne(shape[*axis]);
  }
  return strides;
}

std::optional<std::vector<int>> DenseOrder(const Type& type) {
  std::vector<int> order(type.rank());
  std::iota(order.begin(), order.end(), 0);
  if (type.is_contiguous()) return order;
  // Finds the axes from the innermost outwards; those of length one end up in front.
  Size stride = 1;
  for (auto end = order.end(); end != order.begin(); --end) {
    const auto next = std::find_if(order.begin(), end, [&](int axis) {
      return type.shape[axis] != 1 && type.strides[axis] == stride;
    });
    if (next == end) {
      const auto is_unit = [&](int axis) { return type.shape[axis] == 1; };
      return std::all_of(order.begin(), end, is_unit) ? std::optional(order) : std::nullopt;
    }
    stride *= type.shape[*next];
    std::rotate(next, next + 1, end);
  }
  return order;
}

bool SameStrides(const Type& a, const Type& b) {
  for (size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return IsEmpty(a.shape);
  }
  return true;
}

bool SameButForStrides(const Type& a, const Type& b) {
  return a.kind == b.kind && a.dtype == b.dtype && a.requires_grad == b.requires_grad &&
         a.shape == b.shape && a.device == b.device && a.value == b.value;
}

std::string ToString(const Type& type) {
  switch (type.kind) {
    case Type::Kind::kUnknown:
      return "unknown";
    case Type::Kind::kNone:
      return "none";
    case Type::Kind::kInt:
      return type.value ? fmt::format("int({})", *type.value) : "int";
    case Type::Kind::kFloat:
      return "float";
    case Type::Kind::kBool:
      return "bool";
    case Type::Kind::kTensor:
      break;
  }
  std::string text = fmt::format("{}{}", ShortName(type.dtype), ToString(type.shape));
  if (type.strides != ContiguousStrides(type.shape)) {
    text += fmt::format("{{{}}}", fmt::join(type.strides, ", "));
  }
  if (type.device != "cpu") text += " on " + type.device;
  if (type.requires_grad) text += " grad";
  return text;
}

}  // namespace graphopt
