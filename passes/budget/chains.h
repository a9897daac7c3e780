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

// A wide value of the forward.
struct Seed {
  ValueId value;
  int64_t max_chunks = 0;
  int axes = 0;  // How many of its first ones may be cut.
};

// The chains around the seeds, in chunks that come near `limit` bytes. No two share a call. `room`
// is the number of calls that chunks may still add.
std::vector<RowChain> FindChains(PassContext& context, PairEditor& editor,
                                 const std::vector<Seed>& seeds, double limit, int64_t& room);

}  // namespace graphopt
