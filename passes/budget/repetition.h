// How a backward can make the results of a forward's call again.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "rewrite/rewriter.h"

namespace graphopt {

struct Repetition {
  const Call* call = nullptr;  // In place of the node's own, if that has an effect.
  Values operands;
  uint32_t results = 0;       // How many of the first results it gives.
  std::string_view obstacle;  // If none, why.
};

// The forward's calls that make what the option `must_save` names.
absl::flat_hash_set<NodeId> MustSaveCalls(PassContext& context);

// Goes by the call alone. Whether the backward can have its operands is the caller's question.
Repetition RepetitionOf(PassContext& context, NodeId node);

// `operands` are the backward's values for the repetition's.
Values EmitRepetition(Rewriter& backward, NodeId node, const Repetition& repetition,
                      const Values& operands);

}  // namespace graphopt
