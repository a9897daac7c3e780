#pragma once

#include "runtime/steps.h"

namespace graphopt::tiles {

// Drops the steps whose results nothing stores or stashes. Lookups stay, since they may fail.
void RemoveDeadSteps(Steps& steps);

// That, and then it makes matmuls of sums of products, moves the map after a matmul into it, and
// has copies made in their places.
void Simplify(Steps& steps);

}  // namespace graphopt::tiles
