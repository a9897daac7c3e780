#include "passes/cleanup/remove_dead_code.h"

#include "pass/rewriter.h"

namespace graphopt {
namespace {

// The commit goes on to remove the producers that only this node used.
Outcome RemoveIfDead(Rewriter& rewriter, NodeId id) {
  if (rewriter.graph().is_used(id) || !rewriter.CanRemoveUnused(id)) return {};
  rewriter.Remove(id);
  return Applied("dead");
}

}  // namespace

Pass MakeRemoveDeadCode() {
  return {.name = "remove_dead_code",
          .summary = "Removes calls that have no effects and no users",
          .run = ForEachCall({RemoveIfDead})};
}

}  // namespace graphopt
