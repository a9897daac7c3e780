// What the matcher tries where a pattern's structure does not lead to one answer.
#pragma once

#include <vector>

#include "ir/graph.h"
#include "rules/rule.h"

namespace graphopt::rules {

// Values for an attribute of a step, from the calls that lead from its operands to its value.
Args CandidatesFor(Sort sort, const Graph& graph, const Arg& value, const Args& operands);

// Values before `root` that are computed from the bound ones by the pattern's ops.
std::vector<ValueId> CandidateResults(const Rule& rule, const Graph& graph, const Args& bound,
                                      NodeId root);

}  // namespace graphopt::rules
