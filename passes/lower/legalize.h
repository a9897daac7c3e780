#pragma once

#include "rewrite/op_set.h"
#include "rewrite/pass.h"

namespace graphopt {

// Throws Invalid, naming each op of the module that is not in the set, and why it stayed. Returns
// a warning if the module also has the `copy_`s that the set tolerates.
std::optional<std::string> RequireLegal(const Module& module, const OpSet& ops,
                                        const std::deque<Remark>& remarks);

}  // namespace graphopt
