#pragma once

#include "ops/op_table.h"

namespace graphopt {

void AddNllKernelOps(OpTable& table);

}  // namespace graphopt
