// What batch rules have in common: giving an operand the siblings' axis.
#pragma once

#include <string_view>

#include "ops/op.h"

namespace graphopt {

// `shape` behind an axis that counts the siblings.
Shape StackedShape(const Siblings& siblings, Shape shape);

// The operands stacked, with axes of length one after the first, so that they broadcast against
// stacked tensors that had `rank` axes each.
Arg StackedToRank(Builder& builder, const Siblings& siblings, std::string_view name, int rank);

// The same, but a shared operand is left to broadcast.
Arg SharedOrStacked(Builder& builder, const Siblings& siblings, std::string_view name, int rank);

// The length of `axis` in what each sibling passes.
Shape LengthsOf(const Siblings& siblings, std::string_view name, int axis);

// Splits `wide` along `axis` into the siblings' results, which have these lengths there.
Arg SplitAmong(Builder& builder, const Arg& wide, int axis, const Shape& lengths);

// The same op, with `args` in place of the first sibling's arguments of those names.
Arg EmitWith(Builder& builder, const Siblings& siblings,
             const std::vector<std::pair<std::string_view, Arg>>& args);

// Whether rows of `width` elements, in the dtype in which `op` gets `operand`, suit the fast
// kernels of its device. A GPU's need rows that are multiples of 16 bytes.
bool IsAlignedWidth(const Op& op, Mode mode, const Type& operand, const Size& width);

// Whether the wide rule would concatenate matmuls of one column, which need no alignment, into one
// that lacks it.
bool WideningMisaligns(const Siblings& siblings);

// The wide rule of an op whose free operands are concatenated along their free axes. The first of
// them gives the results' lengths on `result_axis`.
BatchRule WidenAlong(int result_axis);

// The batch rule of an op that works along given axes of its one tensor: the same op on the stack.
Arg BatchAlongAxes(Builder& builder, const Siblings& siblings);

// For an operand that autograd saves of the batched call, and not of the siblings. The copy is
// removed again unless the operand is the caller's.
Arg CopyForBackward(Builder& builder, const Siblings& siblings, const Arg& operand);

}  // namespace graphopt
