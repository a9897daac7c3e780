// Replaces data movement with its cheapest equivalent, by the algebra in piece.h.
//
//   before:  a, b = split(x, [2, 6], dim=1)      after:  z = relu(x)
//            y = cat([a, b], dim=1)
//            z = relu(y)
//
// It merges neighbouring operands of a cat or stack, inlines a nested cat, takes a cut of a join
// from the join's operand, unbinds an axis where it lies, and shortens chains of views, even past a
// pointwise op.
//
// Legal:    source, order, offset and axis are proved equal. A copy becomes a view only if nobody
//           can observe it through writes, outputs or strides, and no gradient turns to None.
// Pays:     by the cost model.
// Numerics: bit-exact.
// Cost:     linear in the join's operands.
#pragma once

#include "pass/pass.h"

namespace graphopt {

Pass MakeSimplifyLayout();

}  // namespace graphopt
