// Turns dropouts into multiplies by masks, which are drawn apart as the dropout of ones.
#pragma once

#include <vector>

#include "analysis/verify.h"
#include "rewrite/rewriter.h"

namespace graphopt {

using Dropouts = std::vector<NodeId>;

// The operand's type may be unknown in one grad mode only: it has a hook, or was written.
inline const Type& MaskTypeOf(const Graph& graph, NodeId dropout) {
  return graph.type(graph.result(dropout));
}

bool IsDrawingDropout(const Graph& graph, NodeId id);
bool CanBecomeProduct(const Graph& graph, NodeId id, const InputSymbols& symbols);

// One call draws them all. A single dropout with a contiguous result keeps its mask on a CPU.
void DrawMasksApart(Rewriter& rewriter, const Dropouts& dropouts);

}  // namespace graphopt
