#include "passes/batch/agenda.h"

#include <algorithm>
#include <queue>
#include <tuple>

#include "passes/layout/layout.h"

namespace graphopt {
namespace {

using Position = Dependences::Position;
constexpr int kMaxViews = 4;  // Between two groups that still count as a chain.

class Scheduler {
 public:
  Scheduler(const Graph& graph, const Dependences& dependences, Signatures& signatures)
      : graph_(graph),
        dependences_(dependences),
        signatures_(signatures),
        waiting_(dependences.predecessor_counts()),
        path_lengths_(dependences.size()),
        buckets_(signatures.counts.size()) {
    for (size_t i = 0; i < buckets_.size(); ++i) buckets_[i].unreleased = signatures.counts[i];
    for (Position each = dependences.size(); each-- > 0;) {
      for (const Position next : dependences.successors(each)) {
        path_lengths_[each] = std::max(path_lengths_[each], path_lengths_[next] + 1);
      }
    }
  }

  Agenda Schedule() && {
    for (Position each = 0; each < dependences_.size(); ++each) {
      if (waiting_[each] == 0) OnReady(each);
    }
    do {
      Drain();
    } while (ReleaseBestBucket());
    for (size_t i = 0; i < agenda_.groups.size(); ++i) agenda_.groups[i].chain = ChainOf(i);
    return std::move(agenda_);
  }

 private:
  struct Bucket {
    std::vector<NodeId> parked;
    uint32_t unreleased = 0;
    uint32_t longest_path = 0;
  };
  struct Seat {
    std::optional<uint32_t> group;
    uint32_t index = 0;
  };
  // A bucket that holds all its remaining members gains nothing by waiting. Otherwise the one with
  // the most left to do goes first.
  using Priority = std::tuple<bool, uint32_t, int64_t>;

  Priority PriorityOf(uint32_t signature) const {
    const Bucket& bucket = buckets_[signature];
    return {bucket.parked.size() == bucket.unreleased, bucket.longest_path, -int64_t{signature}};
  }

  void OnReady(Position position) {
    const NodeId id = dependences_.node(position);
    const uint32_t signature = signatures_.of[id];
    if (signature == Signatures::kNone) return runnable_.push_back(position);
    Bucket& bucket = buckets_[signature];
    const std::optional<Priority> before =
        bucket.parked.empty() ? std::nullopt : std::optional(PriorityOf(signature));
    // Views are nearly free, so they are worth batching only to carry on a group.
    if (graph_[id].call->op->family == Family::kView &&
        !seats_[graph_.producer(graph_.operand(id, 0))].group) {
      --bucket.unreleased;
      runnable_.push_back(position);
    } else {
      bucket.parked.push_back(id);
      bucket.longest_path = std::max(bucket.longest_path, path_lengths_[position]);
    }
    if (!bucket.parked.empty() && before != PriorityOf(signature))
      best_.push(PriorityOf(signature));
  }

  void Drain() {
    while (!runnable_.empty()) {
      const Position position = runnable_.back();
      runnable_.pop_back();
      for (const Position next : dependences_.successors(position)) {
        if (--waiting_[next] == 0) OnReady(next);
      }
    }
  }

  bool ReleaseBestBucket() {
    for (; !best_.empty(); best_.pop()) {
      const auto signature = static_cast<uint32_t>(-std::get<2>(best_.top()));
      Bucket& bucket = buckets_[signature];
      if (bucket.parked.empty() || best_.top() != PriorityOf(signature)) continue;  // Outdated.
      for (const NodeId id : bucket.parked) runnable_.push_back(dependences_.position(id));
      if (bucket.parked.size() > 1) {
        AddGroup(bucket.parked);
      } else {
        agenda_.singletons.push_back(bucket.parked.front());
      }
      bucket.unreleased -= bucket.parked.size();
      bucket.parked.clear();
      bucket.longest_path = 0;
      return true;
    }
    return false;
  }

  // Where a value sits among others like it: in an earlier group, or among a split's results.
  using Place = std::tuple<bool, uint32_t, uint32_t>;  // Is a split; which one; index.
  std::optional<Place> PlaceOf(ValueId value) {
    std::optional<Place> place;
    for (int views = 0; views <= kMaxViews; ++views) {
      const NodeId producer = graph_.producer(value);
      if (const Seat seat = seats_[producer]; seat.group)
        return Place{false, *seat.group, seat.index};
      if (!IsLayoutOp(graph_, producer)) break;
      if (!place && graph_.num_results(producer) > 1) {
        place = {true, dependences_.position(producer), graph_.result_index(value)};
      }
      value = graph_.operand(producer, 0);
    }
    return place;
  }

  // Members that feed one role of one kind of consumer end up together, so that the q, k and v of
  // many heads do not interleave.
  std::pair<uint32_t, uint32_t> RoleOf(NodeId id) {
    std::pair<uint32_t, uint32_t> role;
    for (const Graph::UseId each : graph_.uses(graph_.result(id))) {
      const Use use = graph_[each];
      if (const uint32_t signature = signatures_.of[use.user])
        role = std::max(role, {signature, use.operand});
    }
    return role;
  }

  void AddGroup(const std::vector<NodeId>& members) {
    const auto number = static_cast<uint32_t>(agenda_.groups.size());
    agenda_.groups.push_back({.chain = number});
    using Key = std::tuple<std::optional<Place>, std::pair<uint32_t, uint32_t>, Position>;
    std::vector<Key> keys;
    keys.reserve(members.size());
    for (const NodeId id : members)
      keys.emplace_back(std::nullopt, RoleOf(id), dependences_.position(id));

    bool has_places = false;
    // Lists of tensors may differ in length, and are never concatenated.
    const bool is_write = graph_[members.front()].call->op->family == Family::kWrite;
    for (uint32_t operand = 0; !is_write && operand < graph_.num_operands(members.front());
         ++operand) {
      const ValueId first = graph_.operand(members.front(), operand);
      if (std::ranges::all_of(members,
                              [&](NodeId id) { return graph_.operand(id, operand) == first; }))
        continue;
      const bool decides = !has_places;
      for (size_t i = 0; i < members.size(); ++i) {
        const std::optional<Place> place = PlaceOf(graph_.operand(members[i], operand));
        if (!place) continue;
        has_places = true;
        if (decides) std::get<0>(keys[i]) = place;
        if (!std::get<0>(*place)) Link(number, std::get<1>(*place));
      }
    }
    std::ranges::sort(keys);
    Group& group = agenda_.groups.back();
    for (const Key& key : keys) {
      const NodeId id = dependences_.node(std::get<2>(key));
      seats_[id] = {number, static_cast<uint32_t>(group.members.size())};
      group.members.push_back(id);
    }
  }

  size_t ChainOf(size_t group) {
    std::vector<Group>& groups = agenda_.groups;
    while (groups[group].chain != group) {
      size_t& parent = groups[group].chain;
      parent = groups[parent].chain;
      group = parent;
    }
    return group;
  }

  void Link(size_t a, size_t b) {
    const size_t first = ChainOf(a), second = ChainOf(b);
    agenda_.groups[std::max(first, second)].chain = std::min(first, second);
  }

  const Graph& graph_;
  const Dependences& dependences_;
  Signatures& signatures_;
  std::vector<uint32_t> waiting_;
  std::vector<uint32_t> path_lengths_;
  std::vector<Bucket> buckets_;
  std::vector<Position> runnable_;
  std::priority_queue<Priority> best_;
  SideTable<NodeId, Seat> seats_;
  Agenda agenda_;
};

}  // namespace

Agenda FindGroups(const Graph& graph, const Dependences& dependences, Signatures& signatures) {
  return Scheduler(graph, dependences, signatures).Schedule();
}

}  // namespace graphopt
