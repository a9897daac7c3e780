// Batching writes to separate buffers, as one `_foreach_` call.
#pragma once

#include "ops/op.h"

namespace graphopt {

// For `add_` of a number, and for `copy_`.
void BatchAsForeachAdd(Op& op);
void BatchAsForeachCopy(Op& op);

}  // namespace graphopt
