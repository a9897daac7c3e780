// Regions whose results may get separate backwards, as task heads do.
//
// A backward through such a region reaches all of its operands. That is harmless for a parameter,
// which keeps a gradient of None. Behind any other operand it would free saved tensors, so every
// result must depend on that. And none may depend on another, whose gradient could be asked for.
#pragma once

#include "passes/fuse/outline.h"

namespace graphopt {

// Where that does not hold, calls stay apart by their gradient paths.
Regions FindRegionsAcrossResults(PassContext& context, Unit& unit, Formation formation);

// The positions of the operands that are a model's own parameters, and take a gradient.
std::vector<int64_t> FindParameters(const Graph& graph, const Outlined& outlined);

}  // namespace graphopt
