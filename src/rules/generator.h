// Examples that a rule takes: shapes, broadcasts, dtypes and attributes, found by a seeded search.
#pragma once

#include <vector>

#include "rules/example.h"

namespace graphopt::rules {

// The smallest first. Throws Invalid, naming the step in the way, if it finds none.
std::vector<Example> GenerateExamples(const Rule& rule, const OpTable& ops);

}  // namespace graphopt::rules
