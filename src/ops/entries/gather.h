// Indexing along one axis: index_select, gather and the scatters.
#pragma once

#include "ops/op_table.h"

namespace graphopt {

void AddGatherOps(OpTable& table);

}  // namespace graphopt
