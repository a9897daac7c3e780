#include "passes/fuse/rows.h"

#include <algorithm>
#include <cmath>

#include "analysis/dependences.h"
#include "analysis/gradient_observer.h"
#include "analysis/node_call.h"
#include "passes/fuse/row_calls.h"
#include "runtime/lowerings/lowering.h"

namespace graphopt {
namespace {

constexpr int kNone = -1;

struct Key {
  Size rows;
  bool has_grad_mode = true;
  GradientPaths::Set gradient_paths = GradientPaths::kEmpty;

  bool operator==(const Key&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Key& key) {
    return H::combine(std::move(state), key.rows, key.has_grad_mode, key.gradient_paths);
  }
};

struct Place {
  int region = kNone;
  int stage = 0;  // Of its region. Otherwise the first stage that may read it.
};

// What the operands are taken for, besides the one that leads.
enum class Guess : uint8_t { kAsBefore, kWeight, kRows };
constexpr int kGuesses = 3;

// Zero unless it has a few long sequences.
int PositionAxis(const Type& type) {
  const Shape& shape = type.shape;
  constexpr int64_t kEnoughSamples = tiles::kChunk / 2;  // To fill half of the lanes.
  if (!shape[0].is_constant() || shape[0].constant() >= kEnoughSamples) return 0;
  const bool has_features = CategoryOf(type.dtype) != Category::kInteger;
  const auto end = shape.end() - (has_features ? 1 : 0);
  const auto longest = std::ranges::max_element(shape.begin(), end, {}, [](const Size& size) {
    return size.is_constant() ? size.Estimate() : INFINITY;
  });
  const bool is_long =
      longest != end && (!longest->is_constant() || longest->constant() >= tiles::kChunk);
  return is_long ? static_cast<int>(longest - shape.begin()) : 0;
}

class Finder {
 public:
  Finder(PassContext& context, Unit& unit, const Formation& formation)
      : formation_(formation),
        graph_(unit.graph),
        facts_(unit.facts),
        calls_(unit.graph, *context.module().pool),
        dependences_(unit.graph, unit.facts.storage()) {}

  Regions Find() && {
    TraceGradientPaths();
    for (Dependences::Position at = 0; at < dependences_.size(); ++at) {
      const NodeId id = dependences_.node(at);
      Visit(id);
      const auto [region, stage] = places_[id];
      for (const Dependences::Position next : dependences_.successors(at)) {
        Floors& floors = floors_[dependences_.node(next)];
        floors.inside = std::max(floors.inside, stage);
        floors.outside = std::max(floors.outside, stage + (region != kNone ? 1 : 0));
      }
    }
    return std::move(found_);
  }

 private:
  struct Floors {
    int inside = 0, outside = 0;  // The least stage of a node in a region, and of another.
  };

  // A call without a gradient goes with the next one that reads it.
  void TraceGradientPaths() {
    for (const NodeId id : graph_.nodes_reversed()) {
      if (graph_.num_results(id) > 0 && graph_.type(graph_.result(id)).requires_grad &&
          !IsView(graph_, id))
        paths_[id] = facts_.gradient_paths()[graph_.result(id)];
      const GradientPaths::Set paths = paths_[id];
      for (const ValueId operand : graph_.operands(id)) paths_[graph_.producer(operand)] = paths;
    }
  }

  void Visit(NodeId id) {
    places_[id] = {kNone, floors_[id].outside};
    const std::optional<uint32_t> leader = FindLeader(id);
    try {
      if (IsView(graph_, id)) return AddView(id);
      if (leader && graph_[id].is_call()) return AddCall(id, *leader);
    } catch (const Undecided& refusal) {
      if (leader && PlaceOf(graph_.operand(id, *leader)).region != kNone)
        found_.ends.emplace_back(id, refusal.what());
    }
    const Node& node = graph_[id];
    const bool is_input =
        node.kind() == NodeKind::kPlaceholder && node.syntax->role == Role::kInput;
    for (const ValueId result : graph_.results(id)) {
      const Type& type = graph_.type(result);
      if ((!leader && !is_input) || type.rank() == 0) continue;
      const int positions = PositionAxis(type);
      found_.has_few_sequences |= positions > 0;
      axes_[result] = formation_.tiles_positions ? positions : 0;
    }
  }

  const Place& PlaceOf(ValueId value) { return places_[graph_.producer(value)]; }
  Size RowsOf(ValueId value) { return graph_.type(value).shape[*axes_[value]]; }

  // The operand whose rows are the call's: one from the latest region, if any.
  std::optional<uint32_t> FindLeader(NodeId id) {
    std::optional<uint32_t> leader;
    const auto rank = [&](uint32_t i) {
      const auto [region, stage] = PlaceOf(graph_.operand(id, i));
      return region != kNone ? stage : kNone;
    };
    for (uint32_t i = 0; i < graph_.num_operands(id); ++i) {
      if (axes_[graph_.operand(id, i)] && (!leader || rank(i) > rank(*leader))) leader = i;
    }
    return leader;
  }

  void CheckCanMove(NodeId id) {
    const Node& node = graph_[id];
    if (node.call == nullptr || node.has_recorded_types || graph_.num_results(id) == 0)
      GiveUp("graphopt does not know all about it");
    if (!EffectsOf(graph_, id).is_pure() && !formation_.is_overlooked(id))
      GiveUp("it writes, draws random numbers or has another effect");
    Storage& storage = facts_.storage();
    for (const ValueId operand : graph_.operands(id)) {
      if (storage.IsWrittenAfter(operand, id)) GiveUp("an operand may be written later");
      if (GradientObserver(graph_, operand)) GiveUp("a custom op sees the layout of its gradient");
    }
    for (const ValueId result : graph_.results(id)) {
      if (storage.IsWrittenAfter(result, id)) GiveUp("its result may be written");
    }
  }

  void Record(NodeId id, RowCall call, Place place) {
    for (uint32_t i = 0; i < call.results.size(); ++i)
      axes_[graph_.result(id, i)] = tiles::RowAxis(*call.results[i]);
    found_.calls[id] = std::move(call);
    places_[id] = place;
    if (place.region != kNone) found_.candidates[place.region].nodes.push_back(id);
  }

  // A region repeats the views that it needs, and the others stay.
  void AddView(NodeId id) {
    CheckCanMove(id);
    const ValueId source = graph_.operand(id, 0);
    if (!graph_[id].mode.grad && graph_.type(source).requires_grad) GiveUp("it stops a gradient");
    RowCall call =
        calls_.Fit(id, {calls_.RowType(source, axes_[source])}, axes_[source] ? RowsOf(source) : 0);
    Size taken = 0;
    for (const Type* part : call.results) taken += part->numel();
    // A backward would get all of a weight, of which the region reads a little.
    if (!axes_[source] && taken != call.operands[0]->numel()) GiveUp("it takes part of a weight");
    const Place from = PlaceOf(source);
    // Autograd saves the copy, and a region would save the caller's tensor.
    if (from.region == kNone && !ViewedOperand(graph_, id)) GiveUp("it copies");
    const bool stays_inside = from.region != kNone && from.stage == floors_[id].inside;
    if (from.region != kNone && !stays_inside) GiveUp("an unknown op stands before it");
    Record(id, std::move(call), stays_inside ? from : places_[id]);
  }

  std::optional<int> GuessAxis(ValueId operand, const Size& rows, Guess guess) {
    const Shape& shape = graph_.type(operand).shape;
    const bool agrees = axes_[operand] && RowsOf(operand) == rows;
    if (agrees && guess != Guess::kWeight) return axes_[operand];
    const auto found = std::ranges::find(shape, rows);
    if (guess != Guess::kRows || found == shape.end()) return std::nullopt;
    return static_cast<int>(found - shape.begin());
  }

  // Also gives the rows. If the leader's will not do, the first operand's may.
  std::pair<RowCall, Size> FitAnyGuess(NodeId id, uint32_t leader) {
    std::optional<Undecided> first;
    for (int attempt = 0; attempt < 2 * kGuesses; ++attempt) {
      if (attempt == kGuesses && (std::exchange(leader, 0) == 0 || !axes_[graph_.operand(id, 0)]))
        break;
      const Size rows = RowsOf(graph_.operand(id, leader));
      Types operands;
      for (const ValueId operand : graph_.operands(id)) {
        const bool leads = operands.size() == leader;
        operands.push_back(calls_.RowType(
            operand, leads ? axes_[operand] : GuessAxis(operand, rows, Guess(attempt % kGuesses))));
      }
      try {
        return {calls_.Fit(id, operands, rows), rows};
      } catch (const Undecided& refusal) {
        if (!first) first = refusal;
      }
    }
    throw *first;
  }

  void AddCall(NodeId id, uint32_t leader) {
    CheckCanMove(id);
    if (graph_[id].mode.autocast) GiveUp("it runs under autocast");
    if (!IsCopy(graph_, id) && !EffectsOf(graph_, id).aliases.empty())
      GiveUp("it may return its operand itself");
    auto [call, rows] = FitAnyGuess(id, leader);
    const Key key{rows, graph_[id].mode.grad,
                  formation_.keeps_apart(id) ? paths_[id] : GradientPaths::kEmpty};
    int stage = floors_[id].inside;
    for (uint32_t i = 0; i < graph_.num_operands(id); ++i) {
      const ValueId operand = graph_.operand(id, i);
      const Place from = PlaceOf(operand);
      if (from.region != kNone &&
          (keys_[from.region] != key || tiles::RowAxis(*call.operands[i]) != axes_[operand]))
        stage = std::max(stage, from.stage + 1);
    }
    const auto [entry, is_new] = regions_.try_emplace({stage, key}, static_cast<int>(keys_.size()));
    if (is_new) {
      keys_.push_back(key);
      found_.candidates.push_back({key.rows});
    }
    if (graph_.type(graph_.result(id)).requires_grad) {
      const GradientPaths::Set first =
          first_paths_.try_emplace(entry->second, paths_[id]).first->second;
      found_.candidates[entry->second].has_separate_results |= first != paths_[id];
    }
    Record(id, std::move(call), {entry->second, stage});
  }

  const Formation& formation_;
  const Graph& graph_;
  Facts& facts_;
  RowCalls calls_;
  Dependences dependences_;
  SideTable<NodeId, GradientPaths::Set> paths_;
  SideTable<NodeId, Floors> floors_;
  SideTable<NodeId, Place> places_;
  SideTable<ValueId, std::optional<int>> axes_;
  absl::flat_hash_map<std::pair<int, Key>, int> regions_;
  std::vector<Key> keys_;
  absl::flat_hash_map<int, GradientPaths::Set> first_paths_;  // By region.
  Regions found_;
};

}  // namespace

const Symbol& RowSymbol() {
  static const auto* const kSymbol = new Symbol{"n"};
  return *kSymbol;
}

bool IsCopy(const Graph& graph, NodeId id) {
  return Is(graph, id, Trait::kCopy) ||
         (OpName(graph, id) == "contiguous" && !ViewedOperand(graph, id));
}

bool IsView(const Graph& graph, NodeId id) {
  return graph[id].call != nullptr && graph.num_operands(id) == 1 &&
         tiles::IsView(*graph[id].call->op) && !IsCopy(graph, id);
}

Regions FindRegions(PassContext& context, Unit& unit, const Formation& formation) {
  return Finder(context, unit, formation).Find();
}

}  // namespace graphopt
