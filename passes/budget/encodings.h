// The ways to save a value in fewer bytes, as choices of a plan.
#pragma once

#include "passes/budget/timeline.h"

namespace graphopt {

bool AllowsFp8(const PassContext& context);

// Gives each buffer that can have one its encoding.
void OfferEncodings(PassContext& context, TrainingStep& step);

// Encodes what the timeline says.
void Encode(PassContext& context, TrainingStep& step, const Timeline& timeline);

}  // namespace graphopt
