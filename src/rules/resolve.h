// What can be told of a rule from the op table alone.
#pragma once

#include "ops/op_table.h"
#include "rules/rule.h"

namespace graphopt::rules {

// Whether it calls an op that the table lacks.
bool IsUnknownCall(const Step& step, const OpTable& ops);

// Gives each variable the sort and the dtypes that its uses imply, unless it states them. Throws
// Invalid for a misspelt op or keyword, and for a rule that no graph could bind.
void Resolve(Rule& rule, const OpTable& ops);

bool CallsCustomOp(const Rule& rule, const OpTable& ops);

}  // namespace graphopt::rules
