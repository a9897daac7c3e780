#pragma once

#include "passes/budget/step.h"

namespace graphopt {

// Runs each call of the backward that frees more than it makes as soon as it can.
void HoistFreeingCalls(TrainingStep& step);

}  // namespace graphopt
