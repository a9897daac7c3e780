// The cheapest cut between a source and a sink, by Dinic's algorithm.
#pragma once

#include <cstdint>
#include <vector>

namespace graphopt {

class FlowNetwork {
 public:
  static constexpr uint32_t kSource = 0, kSink = 1;
  static constexpr int64_t kUnlimited = INT64_MAX / 2;

  uint32_t AddVertex();
  void AddEdge(uint32_t from, uint32_t to, int64_t capacity = kUnlimited);
  // For each vertex, whether it is on the sink's side of the cheapest cut that is nearest the sink.
  // Some cut must be finite.
  std::vector<bool> Cut() &&;

 private:
  // An edge and its reverse are neighbours, so each is at the other's index ^ 1.
  struct Edge {
    uint32_t to;
    int64_t room;
  };

  bool MeasureDistances();
  void Saturate();

  std::vector<Edge> edges_;
  std::vector<std::vector<uint32_t>> leaving_{2};
  std::vector<int> distances_;  // To the sink, or -1.
};

}  // namespace graphopt
