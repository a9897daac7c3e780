// Evaluates both sides of a rule on one set of numbers, and compares results and gradients.
#pragma once

#include <string>

#include "eval/machine.h"
#include "rules/data.h"

namespace graphopt::rules {

struct Finding {
  bool has_compared = false;  // At least one finite element.
  std::string difference;
  bool is_in_gradient = false;  // The results agree, so any difference is.
  // One result alone sends zeros where it sent None, as from an op with one backward for them all.
  bool joins_gradients = false;
  // What could not be evaluated: a side, or else its gradients.
  std::string unevaluated, undifferentiated;
};

Finding RunTrial(const Example& example, const Data& data, ReferenceMachine& machine);

// Whether this side of the example's rule raises on the data.
bool Raises(const Example& example, const Block& side, const Data& data, ReferenceMachine& machine);

}  // namespace graphopt::rules
