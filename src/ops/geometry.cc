#include "ops/geometry.h"

#include <algorithm>

#include "ops/conditions.h"

namespace graphopt {
namespace {

// Neighbouring axes that step through storage as one.
struct Run {
  Size length, stride;
};

// From the innermost outwards.
std::vector<Run> FindRuns(const Type& type) {
  std::vector<Run> runs;
  for (int axis = type.rank(); axis-- > 0;) {
    if (type.shape[axis] == 1) continue;
    if (!runs.empty() && type.strides[axis] == runs.back().length * runs.back().stride) {
      runs.back().length *= type.shape[axis];
    } else {
      runs.push_back({type.shape[axis], type.strides[axis]});
    }
  }
  return runs;
}

// Trailing axes of length one take the source's last stride, which can tip a later op's layout.
Shape WithLastStride(const Type& source, const Shape& shape, Shape strides) {
  if (source.rank() == 0 || source.numel() == 0) return strides;
  for (size_t axis = shape.size(); axis-- > 0 && shape[axis] == 1;)
    strides[axis] = source.strides.back();
  return strides;
}

}  // namespace

Shape ResolveShape(const Type& source, Shape request) {
  const Size numel = source.numel();
  const auto refuse = [&](std::string_view why) {
    Fail("{} cannot take the shape {}: {}", ToString(source), ToString(request), why);
  };
  Size* inferred = nullptr;
  Size given = 1;
  for (Size& size : request) {
    if (size == -1) {
      if (inferred != nullptr) refuse("only one size can be -1");
      inferred = &size;
    } else {
      if (!AssumeLessEqual(-1, size) || SurelyLessEqual(size, -1)) refuse("a size is negative");
      given *= size;
    }
  }
  if (inferred == nullptr) {
    if (!AssumeEqual(given, numel)) refuse("the numbers of elements differ");
    return request;
  }
  if (!AssumeUnequal(given, 0)) refuse("beside a size of 0, -1 could be anything");
  const std::optional<Size> exact = ExactDiv(numel, given);
  if (!exact && !AssumeEqual(Mod(numel, given), 0)) refuse("no size fits in place of -1");
  *inferred = exact ? *exact : FloorDiv(numel, given);
  return request;
}

std::optional<Shape> ViewStrides(const Type& source, const Shape& shape) {
  if (source.shape == shape) return source.strides;
  if (source.is_contiguous()) return WithLastStride(source, shape, ContiguousStrides(shape));
  // Deals the new axes out to the runs. None may straddle two of them.
  const std::vector<Run> runs = FindRuns(source);
  Shape strides(shape.size());
  auto run = runs.begin();
  Size covered = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (covered == run->length && shape[axis] != 1 && run + 1 != runs.end()) {
      ++run;
      covered = 1;
    }
    strides[axis] = covered * run->stride;
    covered *= shape[axis];
  }
  if (run + 1 == runs.end()) return WithLastStride(source, shape, std::move(strides));
  // The program then relies on some sizes being equal, and the runs might fit after all.
  if (Product(shape) != source.numel()) {
    GiveUp("how {} divides into {} is unknown", ToString(source), ToString(shape));
  }
  return std::nullopt;
}

bool IsViewable(const Type& source, const Shape& shape) {
  try {
    return ViewStrides(source, shape).has_value();
  } catch (const Undecided&) {
    return false;
  }
}

bool IsExpanded(const Type& type) {
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (type.strides[axis] == 0 && type.shape[axis] != 1) return true;
  }
  return false;
}

bool MayVanish(const Size& size) { return !size.is_constant() && !SurelyLessEqual(2, size); }

Size WrapIndex(const Size& index, const Size& length) {
  if (SurelyLessEqual(0, index)) return index;
  if (SurelyLessEqual(index, -1)) return index + length;
  GiveUp("the sign of the index {} is unknown", index);
}

SliceRange ResolveSlice(const Invocation& call) {
  const Type& self = call.tensor("self");
  if (self.rank() == 0) Fail("a 0-d tensor cannot be sliced");
  const int axis = call.axis("dim");
  const Size& length = self.shape[axis];
  const Size step = call.size("step");
  if (!AssumeLessEqual(1, step)) Fail("a slice's step must be positive, not {}", step);
  const auto bound = [&](std::string_view name, const Size& otherwise) {
    return call.has(name) ? Max(WrapIndex(call.size(name), length), 0) : otherwise;
  };
  const Size start = bound("start", 0);
  const Size span = Max(Min(bound("end", length), length) - start, 0);
  return {axis, start, FloorDiv(span - 1, step) + 1, step};
}

Size ResolveSelect(const Invocation& call) {
  const Type& self = call.tensor("self");
  if (self.rank() == 0) Fail("a 0-d tensor cannot be indexed");
  const Size& length = self.shape[call.axis("dim")];
  const Size index = call.size("index");
  if (!AssumeLessEqual(0, index + length) || !AssumeLessEqual(index + 1, length)) {
    Fail("index {} is out of range for axis {} of {}", call.size("index"), call.axis("dim"),
         ToString(self));
  }
  return WrapIndex(index, length);
}

}  // namespace graphopt
