#pragma once

#include "passes/budget/timeline.h"

namespace graphopt {

// Makes the backward recompute what the timeline says, and puts its calls in that order.
void Recompute(PassContext& context, TrainingStep& step, const Timeline& timeline);

}  // namespace graphopt
