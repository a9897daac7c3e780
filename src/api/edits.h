// What a host must do to its own graph to make it the optimized one.
//
// A host's nodes carry more than a file holds, so it keeps each one that was only normalized, and
// builds the others from the optimized module. Subgraphs are not covered.
#pragma once

#include <string>

#include "ir/module.h"

namespace graphopt {

// `before` is the copy of `after` that was made before the pipeline ran. The result is a JSON list,
// with an object for the graph and another for the backward:
//
//   "kept":        the nodes of `after` for which the host's node of that name can stay.
//   "absorbed":    the nodes that only spell out a part of a kept one, and are not to be built.
//   "sources":     for each other node, the nodes of `before` that it descends from.
//   "successors":  for each node of `before` that is gone or has several results, the argument that
//                  stands for it, or a list with one for each result. It is null where nothing
//                  does.
std::string WriteEdits(const Module& before, const Module& after);

}  // namespace graphopt
