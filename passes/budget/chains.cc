#include "passes/budget/chains.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "passes/budget/repetition.h"

namespace graphopt {
namespace {

// A chain takes in what has this share of its widest value's elements: either half of a gated MLP,
// but not the MLP's input.
constexpr double kWide = 0.4;
constexpr size_t kMaxWindow = 2000;  // It bounds the work.
// A call takes a code generator, or PyTorch's reasoning about symbolic sizes, that much longer.
constexpr int64_t kCompileFactor = 4;

constexpr int kForward = 0, kBackward = 1;

// One of a pair's graphs.
struct Side {
  const Graph& graph;
  Storage& storage;
  absl::flat_hash_map<ValueId, Values> linked;  // To the values of the other.
  absl::flat_hash_set<NodeId> taken;
};
using Sides = std::array<Side, 2>;

// Grows one chain, from one axis of one value.
class Grower {
 public:
  Grower(Sides& sides, ValueId seed, int axis)
      : sides_(sides), min_elements_(kWide * sides[kForward].graph.type(seed).numel().Estimate()) {
    chain_.widest = seed;
    for (Reach(kForward, seed, axis); !open_.empty();) {
      const Rows rows = open_.back();
      open_.pop_back();
      Spread(rows);
    }
  }

  // None if it cannot run in chunks.
  std::optional<RowChain> Finish() && {
    if (chain_.parts[kForward].maps.empty() || !Close(kForward) || !Close(kBackward) || !FindRows())
      return std::nullopt;
    FindWanted(kBackward);
    FindWanted(kForward);
    return std::move(chain_);
  }

 private:
  struct Rows {
    int side;
    ValueId value;
    int axis;
  };

  void Reach(int side, ValueId value, int axis) {
    const Type& type = sides_[side].graph.type(value);
    if (axis >= 0 && type.numel().Estimate() >= min_elements_ &&
        reached_[side].insert(value).second)
      open_.push_back({side, value, axis});
  }

  // Adds the node with its first map that `fits`, and returns that.
  const RowMap* Join(int side, NodeId id, const std::function<bool(const RowMap&)>& fits) {
    const auto& [graph, storage, linked, taken] = sides_[side];
    RowChain::Part& part = chain_.parts[side];
    const auto is_written = [&, side](ValueId value) {
      return sides_[side].storage.IsWritten(value);
    };
    if (part.maps.contains(id) || taken.contains(id) ||
        std::ranges::any_of(graph.results(id), is_written))
      return nullptr;
    for (RowMap& map : RowMapsOf(graph, id)) {
      if (fits(map)) return &(part.maps[id] = std::move(map));
    }
    return nullptr;
  }

  void Spread(const Rows& rows) {
    const Graph& graph = sides_[rows.side].graph;
    const auto join = [&](NodeId id, const std::function<bool(const RowMap&)>& fits) {
      const RowMap* map = Join(rows.side, id, fits);
      if (map == nullptr) return;
      for (uint32_t i = 0; i < map->operands.size(); ++i)
        Reach(rows.side, graph.operand(id, i), map->operands[i]);
      for (uint32_t i = 0; i < map->results.size(); ++i)
        Reach(rows.side, graph.result(id, i), map->results[i]);
    };
    join(graph.producer(rows.value), [&](const RowMap& map) {
      return map.results[graph.result_index(rows.value)] == rows.axis;
    });
    for (const Graph::UseId use : graph.uses(rows.value)) {
      join(graph[use].user,
           [&](const RowMap& map) { return map.operands[graph[use].operand] == rows.axis; });
    }
    for (const ValueId other : sides_[rows.side].linked[rows.value])
      Reach(1 - rows.side, other, rows.axis);
  }

  // The axis on which the chain gives the value in chunks, or a negative number.
  int AxisOf(int side, ValueId value) const {
    const Graph& graph = sides_[side].graph;
    const auto found = chain_.parts[side].maps.find(graph.producer(value));
    return found != chain_.parts[side].maps.end() ? found->second.results[graph.result_index(value)]
                                                  : RowMap::kWhole;
  }

  // Adds the narrow calls that lie between wide ones, such as a softmax's logarithm, and lists all.
  // Calls will change places between the first and the last, so none there may have an effect.
  bool Close(int side) {
    const Graph& graph = sides_[side].graph;
    RowChain::Part& part = chain_.parts[side];
    if (part.maps.empty()) return true;
    const auto [first, last] = std::ranges::minmax(
        part.maps | std::views::keys, [&](NodeId a, NodeId b) { return graph.Precedes(a, b); });
    std::vector<NodeId> window;
    absl::flat_hash_set<NodeId> feeders;
    for (NodeId id = last; id != graph.previous(first); id = graph.previous(id)) {
      if (!EffectsOf(graph, id).is_pure() || window.size() == kMaxWindow) return false;
      if (!part.maps.contains(id) && !feeders.contains(id)) continue;
      window.push_back(id);
      for (const ValueId operand : graph.operands(id)) feeders.insert(graph.producer(operand));
    }
    for (const NodeId id : std::views::reverse(window)) {
      Join(side, id, [&](const RowMap& map) {
        return std::ranges::any_of(std::views::iota(0U, graph.num_operands(id)), [&](uint32_t i) {
          return map.operands[i] >= 0 && map.operands[i] == AxisOf(side, graph.operand(id, i));
        });
      });
      if (part.maps.contains(id)) part.nodes.push_back(id);
    }
    return true;
  }

  bool FindRows() {
    std::optional<Size> rows;
    const auto meet = [&](const Type& type, int axis) {
      if (axis < 0) return;
      const Size& length = type.shape[axis];
      if (rows && rows->is_constant() && length.is_constant()) {
        rows = std::gcd(rows->constant(), length.constant());
      } else if (!rows || !ExactDiv(length, *rows)) {
        rows = !rows || ExactDiv(*rows, length) ? length : Size(1);
      }
    };
    for (const int side : {kForward, kBackward}) {
      const Graph& graph = sides_[side].graph;
      for (const NodeId id : chain_.parts[side].nodes) {
        const RowMap& map = chain_.parts[side].maps[id];
        for (uint32_t i = 0; i < map.operands.size(); ++i)
          meet(graph.type(graph.operand(id, i)), map.operands[i]);
        for (uint32_t i = 0; i < map.results.size(); ++i)
          meet(graph.type(graph.result(id, i)), map.results[i]);
      }
    }
    chain_.rows = rows.value_or(1);
    return chain_.rows.Estimate() >= 2;
  }

  // Whether anything but the chain's chunks reads the value. The forward's output may send it.
  bool HasOtherReader(int side, ValueId value, int axis) const {
    const Graph& graph = sides_[side].graph;
    const RowChain::Part& part = chain_.parts[side];
    int sendings = 0;
    for (const Graph::UseId use : graph.uses(value)) {
      const auto [user, position] = graph[use];
      const auto found = part.maps.find(user);
      const auto is_wanted = [&](ValueId result) { return part.wanted_whole.contains(result); };
      if (side == kForward && user == graph.last()) {
        ++sendings;
      } else if (found == part.maps.end() || found->second.operands[position] != axis ||
                 (ViewedOperand(graph, user) &&
                  std::ranges::any_of(graph.results(user), is_wanted))) {
        return true;
      }
    }
    const auto is_in_chunks = [&](const auto& link) { return link.second == value; };
    return side == kForward &&
           sendings > std::ranges::count_if(chain_.saved_in_chunks, is_in_chunks);
  }

  // A view that is wanted whole stays as it is, so it wants its operand whole.
  void FindWanted(int side) {
    const Graph& graph = sides_[side].graph;
    RowChain::Part& part = chain_.parts[side];
    for (const NodeId id : std::views::reverse(part.nodes)) {
      for (const ValueId result : graph.results(id)) {
        const int axis = AxisOf(side, result);
        if (side == kForward && axis >= 0) {
          for (const ValueId received : sides_[kForward].linked[result]) {
            if (!HasOtherReader(kBackward, received, axis))
              chain_.saved_in_chunks[received] = result;
          }
        }
        if (axis < 0 || HasOtherReader(side, result, axis)) part.wanted_whole.insert(result);
      }
    }
  }

  Sides& sides_;
  const double min_elements_;
  RowChain chain_;
  std::vector<Rows> open_;
  std::array<absl::flat_hash_set<ValueId>, 2> reached_;
};

// The bytes of the buffers that never exist whole, less those that must be put together.
double Benefit(const Sides& sides, const RowChain& chain) {
  double bytes = 0;
  for (const int side : {kForward, kBackward}) {
    const Graph& graph = sides[side].graph;
    const RowChain::Part& part = chain.parts[side];
    for (const NodeId id : part.nodes) {
      if (ViewedOperand(graph, id)) continue;
      for (const ValueId result : graph.results(id)) {
        if (part.maps.at(id).results[graph.result_index(result)] < 0) continue;
        bytes += graph.type(result).bytes() * (part.wanted_whole.contains(result) ? -1 : 1);
      }
    }
  }
  return bytes;
}

bool HasMatmul(const Graph& graph, const RowChain::Part& part) {
  return std::ranges::any_of(part.nodes, [&](NodeId id) { return IsLoweredMatmul(graph, id); });
}

}  // namespace

std::vector<RowChain> FindChains(PassContext& context, PairEditor& editor,
                                 const std::vector<Seed>& seeds, double limit, int64_t& room) {
  const Graph& forward = context.module().graph;
  Sides sides = {Side{forward, editor.forward().facts().storage()},
                 Side{editor.backward().graph(), editor.backward().facts().storage()}};
  for (const Link& link : editor.Links()) {
    if (editor.MayChange(link)) continue;
    sides[kForward].linked[link.sent].push_back(link.received);
    sides[kBackward].linked[link.received].push_back(link.sent);
  }
  sides[kForward].taken = MustSaveCalls(context);
  std::vector<RowChain> chains;
  const int64_t generated = context.backend().behaviour.fuses_pointwise ? kCompileFactor : 1;
  for (const auto& [seed, max_chunks, axes] : seeds) {
    if (sides[kForward].taken.contains(forward.producer(seed))) continue;
    const Type& type = forward.type(seed);
    std::optional<RowChain> best;
    double most = type.bytes() / 2;
    for (int axis = 0; axis < axes; ++axis) {
      std::optional<RowChain> chain = Grower(sides, seed, axis).Finish();
      if (!chain || Benefit(sides, *chain) <= most) continue;
      most = Benefit(sides, *chain);
      best = std::move(chain);
    }
    // A code generator would make one kernel of all the chunks, unless matmuls stand between them.
    if (!best || (generated > 1 && !HasMatmul(forward, best->parts[kForward]))) continue;
    const int64_t symbolic = best->rows.is_constant() ? 1 : kCompileFactor;
    const int64_t calls =
        generated * symbolic *
        (std::ssize(best->parts[kForward].nodes) + std::ssize(best->parts[kBackward].nodes));
    const double wanted = std::min(
        {std::ceil(type.bytes() / limit), best->rows.Estimate(), static_cast<double>(max_chunks)});
    best->chunks = std::min(static_cast<int64_t>(wanted), room / calls);
    if (best->chunks < 2) continue;
    room -= best->chunks * calls;
    for (const int side : {kForward, kBackward})
      sides[side].taken.insert(best->parts[side].nodes.begin(), best->parts[side].nodes.end());
    chains.push_back(*std::move(best));
  }
  return chains;
}

}  // namespace graphopt
