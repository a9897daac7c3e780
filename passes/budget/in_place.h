// Lets a call write its result over an operand that nothing reads later, as when gradients add up.
#pragma once

#include "rewrite/pass.h"

namespace graphopt {

// The positions of the operands that the call's in-place variant could take as its first.
absl::InlinedVector<uint32_t, 2> OverwritableOperands(const Graph& graph, NodeId node);

// In both graphs of a pair.
void RunInPlace(PassContext& context);

}  // namespace graphopt
