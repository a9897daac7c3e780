// What a rule does once its pattern has matched.
#pragma once

#include "passes/rules/site_checker.h"

namespace graphopt::rules {

inline constexpr Reason kIntermediateUsed{
    "intermediate-used", "Something outside a rule's pattern uses a value inside it.",
    "Return that value from the rule too, or mark the rule @if_profitable."};
inline constexpr Reason kFailsHere{
    "fails-here", "A rule does not pass its check with these dtypes, broadcasts and attributes.",
    "Make the replacement right for them. If it cannot be evaluated, mark the rule @trusted."};

// Stages the replacement, or declines.
Outcome Replace(const Match& match, Rewriter& rewriter, NodeId root, SiteChecker& checker);

// As when `lower` has turned a replacement back into its pattern, or a pattern's view has matched
// where the graph has none.
bool ChangesNothing(const Match& match, Rewriter& rewriter, NodeId root);

}  // namespace graphopt::rules
