// The planner's count of a pair's peak, in bytes, for the summary and the statistics.
#pragma once

#include "rewrite/pass.h"

namespace graphopt {

inline constexpr std::string_view kPlanMemory = "plan_memory";

// What a pair that has not been planned would take without a budget.
double UnplannedPeak(Module pair, const OpTable& ops, const Registry& registry,
                     const Settings& settings);
// Of a pair as it stands.
double PresentPeak(Module pair, const OpTable& ops, const Registry& registry,
                   const Settings& settings);

}  // namespace graphopt
