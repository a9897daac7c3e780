#include "passes/budget/measure.h"

#include "passes/budget/encodings.h"
#include "passes/budget/planner.h"
#include "pipeline/registry.h"

namespace graphopt {

double UnplannedPeak(Module pair, const OpTable& ops, const Registry& registry,
                     const Settings& settings) {
  PassContext context(pair, ops, registry, settings, {});
  context.SetRunning({registry.FindPass(kPlanMemory)});
  TrainingStep step(context);
  OfferEncodings(context, step);
  return UnplannedTimeline(step).peak();
}

double PresentPeak(Module pair, const OpTable& ops, const Registry& registry,
                   const Settings& settings) {
  PassContext context(pair, ops, registry, settings, {});
  context.SetRunning({registry.FindPass(kPlanMemory)});
  const TrainingStep step(context);
  return Timeline(step, step.PresentPlan(), Timeline::Reuse::kNone).peak();
}

}  // namespace graphopt
