// Finds ever smaller plans for one training step, whatever the budget.
//
// Each round looks at the moment of the peak, and stops keeping the buffers that free its bytes in
// the least time. What the backward makes again in one go is capped, and the cap rises only when
// nothing else helps, so that the stretches between kept values grow evenly.
#pragma once

#include "passes/budget/step.h"

namespace graphopt {

class Descent {
 public:
  struct Stop {
    size_t moves = 0;
    double peak = 0, seconds = 0;
  };

  Descent(const TrainingStep& step, bool allows_lossy);

  // By falling peak.
  const std::vector<Stop>& stops() const { return stops_; }
  Plan PlanAt(const Stop& stop) const;

 private:
  Plan start_;
  std::vector<std::pair<int, Carry>> moves_;
  std::vector<Stop> stops_;
};

}  // namespace graphopt
