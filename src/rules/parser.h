// Reads a file of rules. It looks up no op, and executes nothing.
#pragma once

#include <vector>

#include "rules/rule.h"

namespace graphopt::rules {

inline constexpr int64_t kVersion = 1;

// Throws Invalid, naming the line, the column and the cause.
std::vector<Rule> ParseRules(Source source);

}  // namespace graphopt::rules
