#include "analysis/dependences.h"

#include <absl/container/flat_hash_map.h>

#include <numeric>
#include <queue>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

using Position = Dependences::Position;
constexpr Position kNowhere = UINT32_MAX;

// The accesses to one storage since it was last written.
struct Accesses {
  Position write = kNowhere;
  std::vector<Position> reads;
};

}  // namespace

Dependences::Dependences(const Graph& graph, Storage& storage) : positions_(graph.id_limit()) {
  std::vector<std::pair<Position, Position>> edges;
  absl::flat_hash_map<ValueId, Accesses> written;
  Position last_fence = kNowhere, last_random = kNowhere, last_ordered = kNowhere;
  for (const NodeId id : graph.nodes()) {
    const Position here = positions_[id.index] = size();
    nodes_.push_back(id);
    const auto after = [&](Position earlier) {
      if (earlier != kNowhere && earlier != here) edges.emplace_back(earlier, here);
    };
    for (const ValueId operand : graph.operands(id)) {
      after(position(graph.producer(operand)));
      if (!storage.IsWritten(operand)) continue;
      Accesses& accesses = written[storage.Root(operand)];
      after(accesses.write);
      accesses.reads.push_back(here);
    }
    const Effects effects = EffectsOf(graph, id);
    for (const uint32_t index : effects.writes) {
      Accesses& accesses = written[storage.Root(graph.operand(id, index))];
      std::ranges::for_each(std::exchange(accesses.reads, {}), after);
      accesses.write = here;
    }
    if (effects.random) after(std::exchange(last_random, here));
    if (effects.ordered) after(std::exchange(last_ordered, here));

    after(last_fence);
    const bool opens_region = here > 0 && !storage.InSameRegion(id, nodes_[here - 1]);
    if (opens_region || effects.barrier || id == graph.last()) {
      for (Position earlier = last_fence + 1; earlier < here; ++earlier) after(earlier);
      last_fence = here;
    }
  }

  starts_.resize(size() + 1);
  predecessor_counts_.resize(size());
  for (const auto& [from, to] : edges) {
    ++starts_[from];
    ++predecessor_counts_[to];
  }
  std::inclusive_scan(starts_.begin(), starts_.end(), starts_.begin());
  successors_.resize(edges.size());
  for (const auto& [from, to] : std::views::reverse(edges)) successors_[--starts_[from]] = to;
}

std::vector<NodeId> Dependences::OrderWithAdjacent(
    absl::Span<const absl::Span<const NodeId>> groups) const {
  // A group waits, and runs, under the position of its first member.
  std::vector<Position> leaders(size());
  std::iota(leaders.begin(), leaders.end(), 0);
  std::vector<absl::Span<const NodeId>> members(size());
  for (Position each = 0; each < size(); ++each) members[each] = {&nodes_[each], 1};
  for (const absl::Span<const NodeId> group : groups) {
    for (const NodeId member : group) leaders[position(member)] = position(group.front());
    members[position(group.front())] = group;
  }
  std::vector<uint32_t> waiting(size());
  for (Position each = 0; each < size(); ++each) {
    for (const Position next : successors(each))
      waiting[leaders[next]] += leaders[next] != leaders[each] ? 1 : 0;
  }

  std::priority_queue<Position, std::vector<Position>, std::greater<>> ready;
  for (Position each = 0; each < size(); ++each) {
    if (leaders[each] == each && waiting[each] == 0) ready.push(each);
  }
  std::vector<NodeId> order;
  order.reserve(size());
  while (!ready.empty()) {
    const Position leader = ready.top();
    ready.pop();
    for (const NodeId member : members[leader]) {
      order.push_back(member);
      for (const Position next : successors(position(member))) {
        if (leaders[next] != leader && --waiting[leaders[next]] == 0) ready.push(leaders[next]);
      }
    }
  }
  if (order.size() != size()) throw std::logic_error("the groups form a cycle");
  return order;
}

}  // namespace graphopt
