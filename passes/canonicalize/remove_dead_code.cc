// Removes calls whose results nothing uses.
//
// Legal:    the op is known, has no effects, and cannot raise on bad data. A random op stays, so
//           that later ones draw the same numbers.
// Pays:     always.
// Numerics: bit-exact.
#include "rewrite/rewriter.h"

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
