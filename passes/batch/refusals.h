// Says why siblings stay apart, and what that costs.
#pragma once

#include <absl/types/span.h>

#include <utility>
#include <vector>

#include "analysis/dependences.h"
#include "passes/batch/signature.h"

namespace graphopt {

inline constexpr Reason kNotIndependent{
    "not-independent",
    "Siblings wait for each other, for a write, for a random draw or for an unknown op.",
    "Siblings must not wait for each other. If a write or an unknown op is named, move it from "
    "between them, or write out of place."};
inline constexpr Reason kWritesInPlace{
    "writes-in-place",
    "The siblings write to operands that others can see, or a write hides where their gradients "
    "come from.",
    "Use the form that returns a new tensor: inplace=False, or y = y + x for y += x."};

Outcome NotBatched(std::string_view code, size_t others, std::string_view reason);

// Makes an outcome for the first of `members` speak for all of them.
Outcome ForSiblings(Outcome outcome, const Graph& graph, absl::Span<const NodeId> members);

// What `calls` fewer calls like `node` would save. Their arithmetic and their bytes remain.
Gain GainOfBatching(const PassContext& context, const Graph& graph, NodeId node, size_t calls);

// One refusal for the singletons of one signature that wait for the same thing, with its first
// node.
std::vector<std::pair<NodeId, Outcome>> ExplainSingletons(PassContext& context, Unit& unit,
                                                          const Dependences& dependences,
                                                          Signatures& signatures,
                                                          absl::Span<const NodeId> singletons);

}  // namespace graphopt
