// Binds a rule's pattern to the nodes that end in one root.
//
// A step's forms suggest which values are its operands. Once they are bound, the step is built on
// them as a term, and so are the graph's nodes; only equal terms match. A failure backtracks.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <string>
#include <vector>

#include "rewrite/rewriter.h"
#include "rules/bindings.h"

namespace graphopt::rules {

struct Match {
  Bindings bindings;          // Their Refs are the graph's values.
  std::vector<NodeId> nodes;  // Each once, in the graph's order.
};

// A place may match in several ways. The search goes on past those that this refuses.
using MatchFilter = absl::FunctionRef<bool(const Match&)>;

// The attempt that came furthest.
struct Miss {
  int progress = -1;
  Label root;
  std::string why;
};

// `result` is the one that `root` gives. The others must come before it. A failure that comes
// further than `nearest`, if there is one, replaces it.
std::optional<Match> FindMatch(const Rule& rule, size_t result, Rewriter& rewriter, NodeId root,
                               MatchFilter is_wanted, Miss* nearest = nullptr);

}  // namespace graphopt::rules
