// For encodings that take an axis in groups of a fixed size.
#pragma once

#include "ops/pullback.h"

namespace graphopt {

// `x` with zeros after its elements, up to a multiple of `group` on `axis`. Undecided if the length
// is symbolic and may need some, since each remainder would be a shape of its own to PyTorch.
Term PadToMultiple(const Term& x, int axis, int64_t group);

// The first `length` elements of `axis`.
Term Trim(const Term& x, int axis, const Size& length);

}  // namespace graphopt
