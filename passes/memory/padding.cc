#include "passes/memory/padding.h"

namespace graphopt {

Term PadToMultiple(const Term& x, int axis, int64_t group) {
  Type padding = x.type();
  Size& length = padding.shape[axis];
  if (ExactDiv(length, group)) return x;
  if (!length.is_constant()) GiveUp("the size {} may be no multiple of {}", length, group);
  length = group - length.constant() % group;
  return Term(x.builder(), Arg::List({x, ZerosLike(x.builder(), padding)})).Call("cat", axis);
}

Term Trim(const Term& x, int axis, const Size& length) {
  return x.type().shape[axis] == length ? x : x.Call("slice.Tensor", axis, 0, length);
}

}  // namespace graphopt
