#include "explain/memory_profile.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <limits>
#include <tuple>

#include "analysis/liveness.h"
#include "ops/op.h"

namespace graphopt {
namespace {

using Point = MemoryProfile::Point;
using Holding = MemoryProfile::Holding;
using enum Holding::Role;

constexpr size_t kMostPoints = 2000, kMostHoldings = 2000;
constexpr size_t kToTheEnd = std::numeric_limits<size_t>::max();

struct Buffer {
  const Graph* graph;
  ValueId base;
  double bytes;
  size_t first, last;  // Calls.
  Holding::Role role = kTemporary;
};

// The buffers of a module on one axis of calls, so that a saved value reaches into the backward.
class Timeline {
 public:
  explicit Timeline(const Module& module) {
    const Graph& forward = module.graph;
    Liveness liveness(forward);
    Owners owners;
    Run(forward, liveness, owners);
    input_bytes = liveness.input_bytes();
    const size_t saved = module.backward ? module.backward->saved.size() : 0;
    Keep(forward, forward.num_operands(forward.last()) - saved, liveness, owners, kResult);
    if (!module.backward) return;

    backward_begins = calls.size();
    const Graph& backward = module.backward->graph;
    Owners received;
    for (size_t i = 0; i < saved; ++i) {
      const auto owner = owners.find(liveness.BaseOf(module.saved_value(i)));
      if (owner == owners.end()) continue;
      received.emplace(backward.result(module.backward->saved[i]), owner->second);
      Buffer& buffer = buffers[owner->second];
      if (buffer.role == kResult) continue;
      buffer.role = kSaved;
      buffer.last = backward_begins - 1;
    }
    Liveness of_backward(backward);
    for (const NodeId tangent : module.backward->tangents) {
      if (tangent) Allocate(backward, backward.result(tangent), of_backward, received);
    }
    Run(backward, of_backward, received);
    Keep(backward, backward.num_operands(backward.last()), of_backward, received, kGradient);
  }

  std::vector<OriginId> calls;
  std::vector<Buffer> buffers;
  size_t backward_begins = 0;
  double input_bytes = 0;

 private:
  using Owners = absl::flat_hash_map<ValueId, size_t>;  // From a base to its buffer.

  void Allocate(const Graph& graph, ValueId base, Liveness& liveness, Owners& owners) {
    owners.emplace(base, buffers.size());
    buffers.push_back({&graph, base, liveness.BytesOfBuffer(base), calls.size(), calls.size()});
  }

  void Run(const Graph& graph, Liveness& liveness, Owners& owners) {
    for (const NodeId id : graph.nodes()) {
      if (!graph[id].is_call()) continue;
      for (const ValueId operand : graph.operands(id)) {
        const auto owner = owners.find(liveness.BaseOf(operand));
        if (owner == owners.end()) continue;
        buffers[owner->second].last = std::max(buffers[owner->second].last, calls.size());
      }
      for (const ValueId result : graph.results(id)) {
        if (liveness.BaseOf(result) == result) Allocate(graph, result, liveness, owners);
      }
      calls.push_back(graph[id].label.origin);
    }
  }

  // The caller holds the first `count` values that the graph returns.
  void Keep(const Graph& graph, size_t count, Liveness& liveness, const Owners& owners,
            Holding::Role role) {
    for (uint32_t i = 0; i < count; ++i) {
      const auto owner = owners.find(liveness.BaseOf(graph.operand(graph.last(), i)));
      if (owner == owners.end()) continue;
      buffers[owner->second].role = role;
      buffers[owner->second].last = kToTheEnd;
    }
  }
};

std::vector<Point> CurveOf(const Timeline& timeline) {
  const size_t calls = timeline.calls.size();
  std::vector<double> changes(calls + 1);
  for (const Buffer& buffer : timeline.buffers) {
    changes[buffer.first] += buffer.bytes;
    changes[buffer.last < calls ? buffer.last + 1 : calls] -= buffer.bytes;
  }
  std::vector<Point> curve;
  curve.reserve(calls);
  double live = 0;
  for (const OriginId origin : timeline.calls) {
    live += changes[curve.size()];
    curve.push_back({std::ssize(curve), live, origin});
  }
  return curve;
}

// Keeps both ends, and the first of the lowest and of the highest points of each stretch.
std::vector<Point> Thin(std::vector<Point> curve) {
  if (curve.size() <= kMostPoints) return curve;
  const size_t length = curve.size() / (kMostPoints / 2 - 1) + 1;
  std::vector<Point> thinned = {curve.front()};
  const auto keep = [&](const Point& point) {
    if (point.call > thinned.back().call) thinned.push_back(point);
  };
  for (size_t begin = 0; begin < curve.size(); begin += length) {
    const auto stretch = absl::MakeConstSpan(curve).subspan(begin, length);
    const Point* low = std::ranges::min_element(stretch, {}, &Point::bytes);
    const Point* high = std::ranges::max_element(stretch, {}, &Point::bytes);
    keep(*std::min(low, high));
    keep(*std::max(low, high));
  }
  keep(curve.back());
  return thinned;
}

std::string_view OpOf(const Node& node) {
  if (node.call != nullptr) return node.call->op->name;
  return node.is_call() ? std::string_view(node.syntax->target) : "grad_output";
}

std::vector<Holding> HoldingsAt(size_t call, const Timeline& timeline) {
  using Key = std::tuple<Holding::Role, std::string_view, const Type*, LocationId>;
  absl::flat_hash_map<Key, size_t> indices;
  std::vector<Holding> holdings;
  for (const auto& [graph, base, bytes, first, last, role] : timeline.buffers) {
    if (call < first || call > last || bytes == 0) continue;
    const Node& node = (*graph)[graph->producer(base)];
    const Type& type = graph->type(base);
    const auto [entry, is_new] =
        indices.try_emplace({role, OpOf(node), &type, node.label.location}, holdings.size());
    if (is_new) {
      holdings.push_back({role, std::string(OpOf(node)),
                          fmt::format("{}{}", ShortName(type.dtype), ToString(type.shape)),
                          node.label.location, node.label.origin});
    }
    ++holdings[entry->second].count;
    holdings[entry->second].bytes += bytes;
  }
  std::ranges::stable_sort(holdings, std::greater(), &Holding::bytes);
  holdings.resize(std::min(holdings.size(), kMostHoldings));
  return holdings;
}

}  // namespace

MemoryProfile ProfileMemory(const Module& module) {
  const Timeline timeline(module);
  MemoryProfile profile{Thin(CurveOf(timeline)), static_cast<int64_t>(timeline.backward_begins),
                        timeline.input_bytes};
  const auto peak = std::ranges::max_element(profile.curve, {}, &Point::bytes);
  if (peak != profile.curve.end()) profile.at_peak = HoldingsAt(peak->call, timeline);
  return profile;
}

}  // namespace graphopt
