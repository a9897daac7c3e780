// Guesses from a value's users which data would keep a run valid, finite and informative. A wrong
// guess can only leave more unchecked.
#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace graphopt {

struct Demand {
  double attenuation = 1;  // Divides its variance. For a weight, the fan-in.
  bool positive = false;   // It is a variance, a divisor, or goes under a root or a logarithm.
  double index_limit = 0;  // If not zero, it indexes an axis of this length.
};

SideTable<ValueId, Demand> FindDemands(const Graph& graph);

}  // namespace graphopt
