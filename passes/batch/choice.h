// Decides how much of a chain to batch.
//
// A group pays only with its neighbours, whose stacks and unbinds cancel its own. So the chain is
// staged in order and priced as it grows. That shows where to stop, and which groups lose; the
// chain is tried again without those, and once in tiles that fit the cache.
#pragma once

#include <functional>
#include <vector>

#include "passes/batch/agenda.h"
#include "rewrite/rewriter.h"

namespace graphopt {

struct Choice {
  std::vector<Group> groups;
  CostChange change;  // Of these groups.
  CostChange whole;   // Of the chain as it was given.
};

// `stage` stages one group, or returns false and leaves nothing behind. Nothing stays staged.
// Policy::kAlways takes every group that can be staged.
Choice ChooseGroups(Rewriter& rewriter, std::vector<Group> chain, Policy policy,
                    const std::function<bool(const Group&)>& stage);

}  // namespace graphopt
