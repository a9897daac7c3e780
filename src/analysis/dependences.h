// What must run before what: data edges, and edges that keep reads, writes, random draws and
// barriers in order. Any topological order of it computes the same thing.
#pragma once

#include <absl/types/span.h>

#include <vector>

#include "analysis/storage.h"

namespace graphopt {

class Dependences {
 public:
  // A node's index in the graph's present order.
  using Position = uint32_t;

  Dependences(const Graph& graph, Storage& storage);

  Position size() const { return static_cast<Position>(nodes_.size()); }
  NodeId node(Position position) const { return nodes_[position]; }
  Position position(NodeId node) const { return positions_[node.index]; }
  // An edge may be listed more than once, and is then counted as often.
  absl::Span<const Position> successors(Position position) const {
    return {successors_.data() + starts_[position], starts_[position + 1] - starts_[position]};
  }
  const std::vector<uint32_t>& predecessor_counts() const { return predecessor_counts_; }

  // The order closest to the present one in which each group's members are adjacent, as given.
  // Running each group as one node must make no cycle.
  std::vector<NodeId> OrderWithAdjacent(absl::Span<const absl::Span<const NodeId>> groups) const;

 private:
  std::vector<NodeId> nodes_;
  std::vector<Position> positions_;
  std::vector<size_t> starts_;
  std::vector<Position> successors_;
  std::vector<uint32_t> predecessor_counts_;
};

}  // namespace graphopt
