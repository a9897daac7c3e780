#pragma once

#include "rewrite/pass.h"

namespace graphopt {

// Whether the nodes that this rule makes only restate the one that they replace.
bool IsNormalizingRule(const Cause& cause);

}  // namespace graphopt
