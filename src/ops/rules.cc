#include "ops/rules.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "ops/conditions.h"

namespace graphopt {
namespace {

bool IsFloat8(DType dtype) { return IsFloat(dtype) && ByteWidth(dtype) == 1; }

bool IsWideUnsigned(DType dtype) {
  return dtype == DType::kUInt16 || dtype == DType::kUInt32 || dtype == DType::kUInt64;
}

DType ToComplex(DType dtype) {
  if (CategoryOf(dtype) == Category::kComplex) return dtype;
  if (dtype == DType::kFloat16) return DType::kComplex32;
  return dtype == DType::kFloat64 ? DType::kComplex128 : DType::kComplex64;
}

// The dtype that a number has when nothing else decides.
DType NumberDType(const Scope& scope, const Arg& number) {
  if (number.is(Compound::Kind::kComplex)) return DType::kComplex64;
  const auto holds = [&](Type::Kind kind) {
    return number.is<Ref>() && scope.type(number.get<Ref>()).kind == kind;
  };
  if (number.is<bool>() || holds(Type::Kind::kBool)) return DType::kBool;
  if (number.is<Size>() || holds(Type::Kind::kInt)) return DType::kInt64;
  if (number.is<Float>() || holds(Type::Kind::kFloat)) return DType::kFloat32;
  GiveUp("an operand's type is unknown");
}

std::optional<DType> Outrank(std::optional<DType> strong, std::optional<DType> weak) {
  if (!strong || !weak) return strong ? strong : weak;
  if (CategoryOf(*weak) <= CategoryOf(*strong)) return strong;
  return IsFloat(*strong) ? ToComplex(*strong) : PromoteTypes(*strong, *weak);
}

// Strides matter only in a tensor that is not empty, where a multiple of a stride is no smaller.
bool StrideAtMost(const Size& a, const Size& b) {
  if (SurelyLessEqual(a, b)) return true;
  if (SurelyLessEqual(b, a)) return false;
  if (ExactDiv(b, a)) return true;
  if (ExactDiv(a, b)) return false;
  GiveUp("the order of the strides {} and {} is unknown", a, b);
}

enum class Nesting : uint8_t { kInside, kOutside, kUndecided };

// Where axis `a` of the result lies relative to axis `b`, for the first operand that has a say.
Nesting Nest(int a, int b, const Shape& shape, const std::vector<Shape>& operand_strides) {
  for (const Shape& strides : operand_strides) {
    if (strides[a] == 0 || strides[b] == 0) continue;
    if (strides[a] != strides[b]) {
      return StrideAtMost(strides[a], strides[b]) ? Nesting::kInside : Nesting::kOutside;
    }
    if (!StrideAtMost(shape[a], shape[b])) return Nesting::kOutside;
  }
  return Nesting::kUndecided;
}

Shape BroadcastStrides(const Type& operand, const Shape& shape) {
  Shape strides(shape.size(), 0);
  const size_t missing = shape.size() - operand.rank();
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (operand.shape[axis] != 1 || shape[missing + axis] == 1) {
      strides[missing + axis] = operand.strides[axis];
    }
  }
  return strides;
}

// An insertion sort that steps over undecided pairs. The relation is not transitive, so no other
// sort would give PyTorch's order.
Shape SortedStrides(const Shape& shape, absl::Span<const Type* const> operands) {
  std::vector<Shape> strides;
  for (const Type* operand : operands) strides.push_back(BroadcastStrides(*operand, shape));
  std::vector<int> order(shape.size());  // Innermost first, until it is reversed below.
  std::iota(order.rbegin(), order.rend(), 0);
  for (size_t next = 1; next < order.size(); ++next) {
    for (size_t moving = next, other = next; other-- > 0;) {
      const Nesting nesting = Nest(order[other], order[moving], shape, strides);
      if (nesting == Nesting::kInside) break;
      if (nesting == Nesting::kOutside)
        std::swap(order[other], order[std::exchange(moving, other)]);
    }
  }
  std::ranges::reverse(order);
  return StridesInOrder(shape, order);
}

std::vector<int> ChannelsLastOrder(size_t rank) {
  return rank == 4 ? std::vector{0, 2, 3, 1} : std::vector{0, 2, 3, 4, 1};
}

bool IsChannelsLast2d(const Type* type) {
  if (type->rank() != 4) return false;
  Type expected = *type;
  expected.strides = ChannelsLastStrides(type->shape);
  return SameStrides(*type, expected);
}

}  // namespace

DType PromoteTypes(DType a, DType b) {
  if (a == b) return a;
  if (b < a) std::swap(a, b);  // The enumerators are sorted by category, then mostly by width.
  if (IsFloat8(a) || IsFloat8(b) || ((IsWideUnsigned(a) || IsWideUnsigned(b)) && !IsFloat(b))) {
    Fail("{} and {} have no common dtype", Name(a), Name(b));
  }
  if (a == DType::kUInt8 && b == DType::kInt8) return DType::kInt16;
  if (a == DType::kFloat16 && b == DType::kBFloat16) return DType::kFloat32;
  if (IsFloat(a) && CategoryOf(b) == Category::kComplex) return std::max(ToComplex(a), b);
  return b;
}

double LargestFinite(DType dtype) {
  if (dtype == DType::kFloat16) return 65504;
  if (dtype == DType::kBFloat16) return 0x1.FEp127;
  return dtype == DType::kFloat32 ? std::numeric_limits<float>::max()
                                  : std::numeric_limits<double>::max();
}

DType ResultType(const Scope& scope, absl::Span<const Arg> operands) {
  std::optional<DType> with_axes, without_axes, numbers;
  const auto add = [](std::optional<DType>& tier, DType dtype) {
    tier = PromoteTypes(tier.value_or(dtype), dtype);
  };
  for (const Arg& operand : operands) {
    if (operand.is<Ref>() && scope.type(operand.get<Ref>()).is_tensor()) {
      const Type& type = scope.tensor(operand);
      add(type.rank() > 0 ? with_axes : without_axes, type.dtype);
    } else if (!operand.is_none()) {
      add(numbers, NumberDType(scope, operand));
    }
  }
  const std::optional<DType> result = Outrank(with_axes, Outrank(without_axes, numbers));
  if (!result) Fail("there is no operand");
  return *result;
}

Shape Broadcast(const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  for (size_t back = 1; back <= std::min(a.size(), b.size()); ++back) {
    const Size &x = a[a.size() - back], &y = b[b.size() - back];
    Size& size = shape[shape.size() - back];
    if (x == y || x == 1 || y == 1) {
      size = x == 1 ? y : x;
      continue;
    }
    const bool x_stays = ProveEqual(x, 1) == Truth::kNo, y_stays = ProveEqual(y, 1) == Truth::kNo;
    if (!x_stays && !y_stays) GiveUp("either of the sizes {} and {} may be one", x, y);
    if (!(x_stays ? AssumeBroadcasts(y, x) : AssumeBroadcasts(x, y))) {
      Fail("the shapes {} and {} do not broadcast", ToString(a), ToString(b));
    }
    size = x_stays && !y.is_constant() ? x : y;
  }
  return shape;
}

void CheckExpands(const Shape& from, const Shape& to) {
  bool fits = from.size() <= to.size();
  for (size_t back = 1; fits && back <= from.size(); ++back) {
    fits = AssumeBroadcasts(from[from.size() - back], to[to.size() - back]);
  }
  if (!fits) Fail("the shape {} does not broadcast to {}", ToString(from), ToString(to));
}

Shape ElementwiseStrides(const Shape& shape, absl::Span<const Type* const> operands) {
  if (shape.size() < 2) return ContiguousStrides(shape);
  const auto all = [&](const auto& holds) { return std::ranges::all_of(operands, holds); };
  if (all([&](const Type* type) { return type->shape == shape; })) {
    if (all([](const Type* type) { return type->is_contiguous(); }))
      return ContiguousStrides(shape);
    if (all(IsChannelsLast2d)) return ChannelsLastStrides(shape);
    const Type& first = *operands.front();
    if (all([&](const Type* type) { return type->strides == first.strides; }) &&
        DenseOrder(first)) {
      return first.strides;
    }
  }
  return SortedStrides(shape, operands);
}

Shape PreservedStrides(const Type& source) {
  return DenseOrder(source) ? source.strides : SortedStrides(source.shape, {&source});
}

Shape ChannelsLastStrides(const Shape& shape) {
  return StridesInOrder(shape, ChannelsLastOrder(shape.size()));
}

bool SuggestsChannelsLast(const Type& type) {
  if ((type.rank() != 4 && type.rank() != 5) || type.strides[1] == 0) return false;
  const std::vector<int> order = ChannelsLastOrder(type.rank());
  Size span = 0;  // Of the axes seen so far.
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (type.shape[*axis] == 0 || !StrideAtMost(span, type.strides[*axis])) return false;
    // With one element a sample both formats fit, and contiguous wins.
    if (*axis == 0 && span == type.strides[1]) return false;
    span = type.strides[*axis] * type.shape[*axis];
  }
  return true;
}

Shape SuggestedStrides(const Shape& shape, const Type& source) {
  return SuggestsChannelsLast(source) ? ChannelsLastStrides(shape) : ContiguousStrides(shape);
}

}  // namespace graphopt
