// Every plan worth having for a pair: each is the fastest at its peak. They do not depend on the
// budget, so a lower budget never gets a higher peak.
#pragma once

#include <deque>

#include "passes/budget/descent.h"
#include "passes/budget/timeline.h"

namespace graphopt {

Timeline UnplannedTimeline(const TrainingStep& step);

// Runs the activations of over `chunk_limit` bytes in chunks, and describes the pair that results.
TrainingStep PrepareStep(PassContext& context, double chunk_limit);

class MemoryPlanner {
 public:
  struct Choice {
    double peak = 0, seconds = 0;
    double chunk_limit = 0;
    const Descent* descent = nullptr;
    Descent::Stop stop;

    // For the step that `PrepareStep` gives at that limit.
    Plan plan() const { return descent->PlanAt(stop); }
  };

  // Works on copies.
  explicit MemoryPlanner(PassContext& context);

  double unplanned_peak() const { return unplanned_peak_; }
  double unplanned_seconds() const { return unplanned_seconds_; }
  // Ever smaller, and ever slower.
  const std::vector<Choice>& choices() const { return choices_; }

 private:
  // Returns the least peak.
  double AddChoices(const TrainingStep& step, double chunk_limit, bool allows_fp8);
  void KeepTheBest();

  double unplanned_peak_ = 0, unplanned_seconds_ = 0;
  std::deque<Descent> descents_;
  std::vector<Choice> choices_;
};

}  // namespace graphopt
