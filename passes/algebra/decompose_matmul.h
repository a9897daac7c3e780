#pragma once

#include "rewrite/pass.h"

namespace graphopt {

// Whether the pass takes a matmul of these operands, cost aside.
bool IsMemoryBound(const Type& left, const Type& right, const PassContext& context);

}  // namespace graphopt
