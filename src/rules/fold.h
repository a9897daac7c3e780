// The calls of a rule that become no nodes: arithmetic on numbers, and questions about types.
#pragma once

#include <optional>

#include "ops/invocation.h"

namespace graphopt::rules {

// Whether some arguments make this target such a call.
bool MayFold(const Syntax& syntax);

// Python's answer, or nothing if the call is an op's. `scope` may be null if there are no Refs.
// Throws Invalid for an index out of range, and Undecided for other arithmetic without an answer.
std::optional<Arg> Fold(const Syntax& syntax, const Scope* scope);

}  // namespace graphopt::rules
