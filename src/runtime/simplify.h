#pragma once

#include "runtime/steps.h"

namespace graphopt::tiles {

// Drops the steps whose results nothing stores, moves each ReLU into the matmul before it, and has
// the parts of a concat made in their places.
void Simplify(Steps& steps);

}  // namespace graphopt::tiles
