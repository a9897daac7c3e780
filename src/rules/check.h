// Whether a rule holds: both sides are evaluated, with gradients, on many examples.
#pragma once

#include <string>
#include <vector>

#include "rules/example.h"

namespace graphopt::rules {

struct Verdict {
  size_t examples = 0, trials = 0;  // Those that compared something.
  // The smallest that was found: a line for each variable, and then what differs.
  std::vector<std::string> counterexample;
  bool joins_gradients = false;  // See Finding.
  // The first reason why a side, or else a gradient, could not be evaluated.
  std::string unevaluated, undifferentiated;
};

// The examples are ones that their rule accepts, the smallest first.
Verdict Check(const OpTable& ops, const std::vector<Example>& examples);

// Whether some bad index makes the pattern raise, and each that does makes the replacement raise
// too. Throws Undecided if a side cannot be evaluated.
bool KeepsErrors(const OpTable& ops, const Example& example);

}  // namespace graphopt::rules
