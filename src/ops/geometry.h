// Which elements a view selects, and how it steps through their storage.
#pragma once

#include <optional>

#include "ops/invocation.h"

namespace graphopt {

// The shape that `view` and `reshape` make of `request`, in which one size may be -1.
Shape ResolveShape(const Type& source, Shape request);

// The strides of a view of `source` in `shape`. Empty if only a copy can have that shape. Like
// PyTorch, it takes a symbolic size to be other than one, and different symbols to differ.
std::optional<Shape> ViewStrides(const Type& source, const Shape& shape);
// False where that is not known.
bool IsViewable(const Type& source, const Shape& shape);

// Whether a stride of zero may make several elements share a place.
bool IsExpanded(const Type& type);

// Whether a symbolic size may be one or less, where layouts follow other rules.
bool MayVanish(const Size& size);

// Counts a negative index from the end. Undecided if its sign is unknown.
Size WrapIndex(const Size& index, const Size& length);

// The elements that a slice takes from one axis. `start` may lie beyond the axis if `length` is 0.
struct SliceRange {
  int axis;
  Size start, length, step;
};

// For a call with the parameters of `slice.Tensor`.
SliceRange ResolveSlice(const Invocation& call);

// The index of a call with the parameters of `select.int`, counted from the start of its axis.
Size ResolveSelect(const Invocation& call);

}  // namespace graphopt
