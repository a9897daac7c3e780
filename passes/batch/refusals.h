// Says why siblings stay apart, and what that costs.
#pragma once

#include <absl/types/span.h>

#include <utility>
#include <vector>

#include "analysis/dependences.h"
#include "passes/batch/signature.h"

namespace graphopt {

Outcome NotBatched(std::string_view code, size_t others, std::string_view reason);

// Makes an outcome for the first of `members` speak for all of them.
Outcome ForSiblings(Outcome outcome, const Graph& graph, absl::Span<const NodeId> members);

// What `calls` fewer calls like `node` would save. Their arithmetic and their bytes remain.
Gain GainOfBatching(const PassContext& context, const Graph& graph, NodeId node, size_t calls);

// One refusal for the loners of one signature that wait for the same thing, with its first node.
std::vector<std::pair<NodeId, Outcome>> ExplainLoners(PassContext& context, Unit& unit,
                                                      const Dependences& dependences,
                                                      Signatures& signatures,
                                                      absl::Span<const NodeId> loners);

}  // namespace graphopt
