// The files of weights and inputs that a command is given.
#pragma once

#include "eval/check.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {

// Binds what the flags name. A failure names the file, and the tensor.
GivenData ReadTensorFiles(const Module& module, const TensorFlags& flags);

}  // namespace graphopt::cli
