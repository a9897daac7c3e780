// Checks a rule again where it matches, once for each kind of place.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <string>

#include "passes/rules/matcher.h"

namespace graphopt::rules {

// Whether it raises on a bad index, or an integer divisor of zero. Such a call is never dead code.
bool MayRaise(const Graph& graph, NodeId node);

struct Ruling {
  std::string objection;         // Empty if the rule may fire.
  bool keeps_errors = false;     // The replacement raises on the bad indices that the pattern does.
  bool joins_gradients = false;  // Its results share one backward.
};

class SiteChecker {
 public:
  Ruling Check(const Match& match, Rewriter& rewriter, NodeId root);

 private:
  absl::flat_hash_map<std::string, Ruling> rulings_;
};

}  // namespace graphopt::rules
