// Learns how a pattern's steps may appear in a graph, by normalizing and lowering them for
// examples.
#pragma once

#include <vector>

#include "rules/example.h"

namespace graphopt::rules {

// Gives the steps their `yield` and `forms`. Throws Invalid for a pattern that could never match.
void LearnForms(Rule& rule, const OpTable& ops, const std::vector<Example>& examples);

}  // namespace graphopt::rules
