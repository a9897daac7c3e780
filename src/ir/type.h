#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/dtype.h"
#include "ir/size.h"

namespace graphopt {

// What is known of one value.
struct Type {
  enum class Kind : uint8_t { kUnknown, kNone, kTensor, kInt, kFloat, kBool };
  Kind kind = Kind::kUnknown;

  DType dtype = DType::kFloat32;
  bool requires_grad = false;
  Shape shape;
  Shape strides;
  std::string device = "cpu";

  std::optional<Size> value;  // Of an int.

  // A contiguous tensor.
  static Type Tensor(DType dtype, Shape shape, std::string device = "cpu");
  static Type Int(std::optional<Size> value) {
    return {.kind = Kind::kInt, .value = std::move(value)};
  }

  bool is_tensor() const { return kind == Kind::kTensor; }
  int rank() const { return static_cast<int>(shape.size()); }
  Size numel() const { return Product(shape); }
  // An estimate where the shape is symbolic; zero for anything but a tensor.
  double bytes() const;
  bool is_contiguous() const;

  bool operator==(const Type&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Type& type) {
    return H::combine(std::move(state), type.kind, type.dtype, type.requires_grad, type.shape,
                      type.strides, type.value.value_or(0));
  }
};

Shape ContiguousStrides(const Shape& shape);

// The strides of a dense tensor whose axes lie in memory in `order`, outermost first.
Shape StridesInOrder(const Shape& shape, const std::vector<int>& order);

// The inverse of StridesInOrder. Empty if the tensor has gaps or overlaps, or may have.
std::optional<std::vector<int>> DenseOrder(const Type& type);

// Compares the strides that address something: those of axes longer than one, in a tensor that is
// not empty. The shapes must be equal.
bool SameStrides(const Type& a, const Type& b);

// Everything but the strides is equal.
bool SameButForStrides(const Type& a, const Type& b);

// As in the text form: "f32[n, 8]", "f32[4, 8]{1, 4} on cuda:0 grad", "int(n)".
std::string ToString(const Type& type);

}  // namespace graphopt
