// Finds the chains of calls around a pair's widest activations whose rows are independent.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <array>

#include "passes/budget/row_maps.h"
#include "rewrite/pair_editor.h"

namespace graphopt {

struct RowChain {
  // The calls in one graph.
  struct Part {
    std::vector<NodeId> nodes;  // In order.
    absl::flat_hash_map<NodeId, RowMap> maps;
    absl::flat_hash_set<ValueId> wanted_whole;  // Results that something else reads too.
  };
  std::array<Part, 2> parts;                              // The forward's, and the backward's.
  absl::flat_hash_map<ValueId, ValueId> saved_in_chunks;  // What is sent, by what is received.

  ValueId widest;  // Of the forward.
  Size rows;       // The length of each axis of rows is a multiple of this.
  int64_t chunks = 0;
};

// Those with an activation of more than `limit` bytes, in chunks that come near that. No two chains
// share a call.
std::vector<RowChain> FindChains(PassContext& context, PairEditor& editor, double limit);

}  // namespace graphopt
