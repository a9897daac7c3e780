#pragma once

#include "ir/module.h"

namespace graphopt {

// The memory that a training program keeps alive for its backward: each storage once, leaving out
// the caller's own inputs and weights. Symbolic sizes count as their examples.
double SavedBytes(const Module& module);

}  // namespace graphopt
