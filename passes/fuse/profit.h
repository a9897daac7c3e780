// What a candidate takes as a region, and what it would take once the other passes had batched it.
#pragma once

#include "passes/fuse/outline.h"
#include "rewrite/rewriter.h"

namespace graphopt {

// Undecided if the runtime cannot run the body after all.
CostChange PriceRegion(const Backend& backend, int threads, Unit& unit, const Candidate& candidate,
                       const Outlined& outlined);

}  // namespace graphopt
