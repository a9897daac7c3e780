// The ways in which a call can run on some of its rows at a time.
#pragma once

#include <vector>

#include "analysis/node_call.h"

namespace graphopt {

// For each operand and result, the axis that has the rows.
struct RowMap {
  static constexpr int kWhole = -1;   // What every chunk reads, or gives alike.
  static constexpr int kSummed = -2;  // A result that is the sum of the chunks', or their mean.

  absl::InlinedVector<int, 4> operands, results;
};

// Cutting each of those axes at the same fraction of its length gives that part of the results.
std::vector<RowMap> RowMapsOf(const Graph& graph, NodeId node);

}  // namespace graphopt
