#include "passes/batch/refusals.h"

#include <algorithm>
#include <deque>
#include <map>

#include "analysis/node_call.h"
#include "rewrite/blame.h"

namespace graphopt {
namespace {

using Position = Dependences::Position;

// What makes one sibling wait for another.
struct Obstacle {
  enum class Kind : uint8_t { kNotFound, kData, kEffect } kind = Kind::kNotFound;
  NodeId culprit;  // The node that has the effect.
};

class PathFinder {
 public:
  PathFinder(const Graph& graph, const Dependences& dependences)
      : graph_(graph),
        dependences_(dependences),
        visits_(dependences.size()),
        budget_(kSpareEdges + kEdgesPerNode * int64_t{dependences.size()}) {}

  // A path of data edges alone is preferred, since removing a write would not end that wait.
  Obstacle Between(Position from, Position to) {
    ++visit_;
    by_data_.assign(1, from);
    by_effect_.clear();
    while (budget_ > 0 && !(by_data_.empty() && by_effect_.empty())) {
      const auto [here, culprit] = TakeNext();
      if (here == to) return {culprit ? Obstacle::Kind::kEffect : Obstacle::Kind::kData, culprit};
      if (std::exchange(visits_[here], visit_) == visit_) continue;
      for (const Position next : dependences_.successors(here)) {
        if (--budget_ <= 0 || next > to) break;
        const NodeId cause = culprit ? culprit : CulpritOf(here, next);
        cause ? by_effect_.push_back({next, cause}) : by_data_.push_back(next);
      }
    }
    return {};
  }

 private:
  // Explaining must stay linear, and a small part of the pass's time.
  static constexpr int64_t kSpareEdges = 1 << 16, kEdgesPerNode = 4;

  std::pair<Position, NodeId> TakeNext() {
    if (by_data_.empty()) {
      const auto next = by_effect_.front();
      by_effect_.pop_front();
      return next;
    }
    const Position next = by_data_.back();
    by_data_.pop_back();
    return {next, {}};
  }

  // None for a data edge.
  NodeId CulpritOf(Position from, Position to) {
    const NodeId earlier = dependences_.node(from), later = dependences_.node(to);
    budget_ -= graph_.num_operands(later) / kEdgesPerNode;
    const auto is_its = [&](ValueId operand) { return graph_.producer(operand) == earlier; };
    if (std::ranges::any_of(graph_.operands(later), is_its)) return {};
    return EffectsOf(graph_, later).is_pure() ? earlier : later;
  }

  const Graph& graph_;
  const Dependences& dependences_;
  std::vector<uint32_t> visits_;
  uint32_t visit_ = 0;
  int64_t budget_;
  std::vector<Position> by_data_;
  std::deque<std::pair<Position, NodeId>> by_effect_;
};

// Singletons that get one refusal, and two siblings that show its reason.
struct Cluster {
  std::vector<NodeId> members;
  Obstacle obstacle;
  NodeId earlier, later;
};

std::string ReasonOf(const Cluster& cluster, const Blame& blame) {
  if (cluster.obstacle.culprit) return blame.Effect(cluster.obstacle.culprit);
  if (cluster.obstacle.kind == Obstacle::Kind::kNotFound) {
    return "they do not become ready at the same time";
  }
  const std::string later = blame.Where(cluster.later), earlier = blame.Where(cluster.earlier);
  if (later == earlier) return fmt::format("one call at {} needs the result of another", later);
  return fmt::format("{}the call at {} needs the result of the one at {}",
                     cluster.members.size() > 2 ? "each waits for another, as " : "", later,
                     earlier);
}

}  // namespace

Outcome ForSiblings(Outcome outcome, const Graph& graph, absl::Span<const NodeId> members) {
  for (const NodeId id : members.subspan(1)) outcome.others.push_back(graph[id].label.origin);
  return outcome;
}

Gain GainOfBatching(const PassContext& context, const Graph& graph, NodeId node, size_t calls) {
  const Target& target = context.target();
  const double overhead =
      std::min(target.call_seconds, EagerBackend(target).Price(graph, node).seconds);
  return {.seconds = overhead * static_cast<double>(calls)};
}

std::vector<std::pair<NodeId, Outcome>> ExplainSingletons(PassContext& context, Unit& unit,
                                                          const Dependences& dependences,
                                                          Signatures& signatures,
                                                          absl::Span<const NodeId> singletons) {
  if (singletons.empty()) return {};
  const Graph& graph = unit.graph;
  std::vector<std::vector<Position>> siblings(signatures.counts.size());
  for (const NodeId id : graph.nodes())
    siblings[signatures.of[id]].push_back(dependences.position(id));

  PathFinder paths(graph, dependences);
  // A loop writes many times on one line, so a culprit counts by its location if it has one.
  std::map<std::tuple<uint32_t, Obstacle::Kind, LocationId, NodeId>, Cluster> clusters;
  for (const NodeId id : singletons) {
    const std::vector<Position>& row = siblings[signatures.of[id]];
    const auto index =
        static_cast<size_t>(std::ranges::lower_bound(row, dependences.position(id)) - row.begin());
    size_t later = std::max<size_t>(index, 1);
    Obstacle obstacle = paths.Between(row[later - 1], row[later]);
    if (obstacle.kind == Obstacle::Kind::kNotFound && index > 0 && index + 1 < row.size()) {
      obstacle = paths.Between(row[index], row[later = index + 1]);
    }
    const LocationId line =
        obstacle.culprit ? graph[obstacle.culprit].label.location : LocationId();
    Cluster& cluster =
        clusters[{signatures.of[id], obstacle.kind, line, line ? NodeId() : obstacle.culprit}];
    if (cluster.members.empty())
      cluster = {{}, obstacle, dependences.node(row[later - 1]), dependences.node(row[later])};
    cluster.members.push_back(id);
  }

  std::vector<std::pair<NodeId, Outcome>> refusals;
  for (const auto& [key, cluster] : clusters) {
    const NodeId first = cluster.members.front();
    const size_t others = signatures.counts[signatures.of[first]] - 1;
    Outcome refusal =
        NotBatched(kNotIndependent.code, others, ReasonOf(cluster, {context.module(), unit}));
    // A wait for data is the model's meaning, so nothing is lost to it.
    if (cluster.obstacle.culprit) {
      refusal.gain =
          GainOfBatching(context, graph, first, std::min(cluster.members.size(), others));
    }
    refusals.emplace_back(first, ForSiblings(std::move(refusal), graph, cluster.members));
  }
  return refusals;
}

Outcome NotBatched(std::string_view code, size_t others, std::string_view reason) {
  return {.code = code,
          .message = fmt::format("not batched with {} other{}: {}", others, others == 1 ? "" : "s",
                                 reason)};
}

}  // namespace graphopt
