#pragma once

#include "ir/module.h"

namespace graphopt {

// Names what rewrites left unnamed as FX would: `permute`, `permute_1`, `getitem`. No name is
// taken that any node of the module has, or had.
void NameNewNodes(Module& module);

}  // namespace graphopt
