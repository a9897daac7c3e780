#include "analysis/gradient_paths.h"

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

bool MayRequireGrad(const Type& type) {
  return type.requires_grad || type.kind == Type::Kind::kUnknown;
}

// A write to shared storage sends gradients along paths that no edge shows.
bool HasHiddenPaths(const Graph& graph, NodeId node) {
  if (graph[node].call == nullptr) return true;
  const Effects effects = EffectsOf(graph, node);
  return effects.barrier || std::ranges::any_of(effects.writes, [&](uint32_t index) {
           const ValueId written = graph.operand(node, index);
           const NodeId producer = graph.producer(written);
           const bool is_private = graph.has_one_use(written) && graph[producer].is_call() &&
                                   EffectsOf(graph, producer).aliases.empty();
           return !is_private && graph[node].call->op->schema.parameters[0].is_written;
         });
}

}  // namespace

GradientPaths::GradientPaths(const Graph& graph) : graph_(graph) {
  for (const NodeId id : graph.nodes_reversed()) OnInsert(id);
}

void GradientPaths::OnInsert(NodeId node) {
  const auto requires_grad = [&](ValueId value) { return MayRequireGrad(graph_.type(value)); };
  if (std::ranges::none_of(graph_.operands(node), requires_grad)) return;
  if (HasHiddenPaths(graph_, node)) {
    const Effects effects = EffectsOf(graph_, node);
    const bool hides = graph_[node].is_call() && (effects.barrier || !effects.writes.empty());
    for (const ValueId operand : graph_.operands(node))
      Add(operand, Distinct(hides ? node : NodeId()));
    return;
  }
  const NodeCall call(graph_, node);
  // An op that may return its operand itself passes gradients on even under no_grad.
  if (!call.mode().grad && !EffectsOf(call).aliases.empty()) {
    for (const ValueId operand : graph_.operands(node)) Add(operand, Distinct());
    return;
  }
  Set arriving = kEmpty;
  for (const ValueId result : graph_.results(node)) arriving = Union(arriving, sets_[result]);
  for (size_t i = 0; i < call.args().size(); ++i) {
    if (!call.op().PassesGradientTo(i)) continue;
    call.args()[i].ForEachRef([&](Ref ref) { Add(call.value(ref), arriving); });
  }
}

GradientPaths::Set GradientPaths::Distinct(NodeId hider) {
  const auto set = static_cast<Set>(parts_.size());
  parts_.emplace_back(kEmpty, kEmpty);
  hidden_parts_.push_back(hider ? set : kEmpty);
  if (hider) hiders_[set] = hider;
  return set;
}

void GradientPaths::Add(ValueId value, Set set) {
  if (MayRequireGrad(graph_.type(value))) sets_[value] = Union(sets_[value], set);
}

GradientPaths::Set GradientPaths::Union(Set a, Set b) {
  if (a > b) std::swap(a, b);
  if (a == kEmpty || a == b || a == parts_[b].first || a == parts_[b].second) return b;
  const auto [entry, is_new] = unions_.emplace(std::pair(a, b), static_cast<Set>(parts_.size()));
  if (is_new) {
    parts_.emplace_back(a, b);
    hidden_parts_.push_back(std::max(hidden_parts_[a], hidden_parts_[b]));
  }
  return entry->second;
}

}  // namespace graphopt
