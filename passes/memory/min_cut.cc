#include "passes/memory/min_cut.h"

#include <algorithm>

namespace graphopt {

uint32_t FlowNetwork::AddVertex() {
  leaving_.emplace_back();
  return static_cast<uint32_t>(leaving_.size() - 1);
}

void FlowNetwork::AddEdge(uint32_t from, uint32_t to, int64_t capacity) {
  leaving_[from].push_back(static_cast<uint32_t>(edges_.size()));
  edges_.push_back({to, capacity});
  leaving_[to].push_back(static_cast<uint32_t>(edges_.size()));
  edges_.push_back({from, 0});
}

std::vector<bool> FlowNetwork::Cut() && {
  while (MeasureDistances()) Saturate();
  std::vector<bool> reaches_sink;
  for (const int distance : distances_) reaches_sink.push_back(distance >= 0);
  return reaches_sink;
}

// Returns whether the source still reaches the sink.
bool FlowNetwork::MeasureDistances() {
  distances_.assign(leaving_.size(), -1);
  distances_[kSink] = 0;
  std::vector<uint32_t> queue = {kSink};
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const uint32_t edge : leaving_[queue[i]]) {
      const uint32_t neighbour = edges_[edge].to;
      if (distances_[neighbour] >= 0 || edges_[edge ^ 1].room == 0) continue;
      distances_[neighbour] = distances_[queue[i]] + 1;
      queue.push_back(neighbour);
    }
  }
  return distances_[kSource] >= 0;
}

// Fills every shortest path.
void FlowNetwork::Saturate() {
  std::vector<size_t> tried(leaving_.size());
  std::vector<uint32_t> path;
  while (true) {
    const uint32_t here = path.empty() ? kSource : edges_[path.back()].to;
    if (here == kSink) {
      int64_t flow = kUnlimited;
      for (const uint32_t edge : path) flow = std::min(flow, edges_[edge].room);
      for (const uint32_t edge : path) {
        edges_[edge].room -= flow;
        edges_[edge ^ 1].room += flow;
      }
      path.clear();
    } else if (tried[here] < leaving_[here].size()) {
      const uint32_t edge = leaving_[here][tried[here]];
      const bool leads_on =
          edges_[edge].room > 0 && distances_[edges_[edge].to] == distances_[here] - 1;
      if (leads_on) {
        path.push_back(edge);
      } else {
        ++tried[here];
      }
    } else if (path.empty()) {
      return;
    } else {
      distances_[here] = -1;
      path.pop_back();
    }
  }
}

}  // namespace graphopt
