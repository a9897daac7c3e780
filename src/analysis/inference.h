// A graph for inference takes no gradients: each call runs under no_grad, and no input needs one.
#pragma once

#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

// Leaves a training program as it is.
void FreezeForInference(Module& module, const OpTable& ops);
bool IsForInference(const Module& module);

}  // namespace graphopt
