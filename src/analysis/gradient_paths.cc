#include "analysis/gradient_paths.h"

#include <algorithm>

#include "analysis/node_call.h"
#include "analysis/storage.h"

namespace graphopt {
namespace {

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
  const auto requires_grad = [&](ValueId value) { return graph_.type(value).requires_grad; };
  if (std::ranges::none_of(graph_.operands(node), requires_grad)) return;
  if (HasHiddenPaths(graph_, node)) {
    for (const ValueId operand : graph_.operands(node)) Add(operand, Distinct());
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

void MarkHiddenGradients(Graph& graph) {
  const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
  std::optional<Storage> storage;  // Most graphs never need it.
  SideTable<ValueId, bool> is_hidden;
  for (const NodeId id : graph.nodes()) {
    const bool reads_hidden =
        storage && std::ranges::any_of(graph.operands(id), [&](ValueId value) {
          return !requires_grad(value) && is_hidden[storage->Root(value)];
        });
    if (!graph[id].is_call() ||
        !(reads_hidden || std::ranges::any_of(graph.operands(id), requires_grad)))
      continue;
    graph[id].has_recorded_types |= reads_hidden;
    if (!graph[id].mode.grad) continue;
    const auto hide = [&](ValueId value) {
      if (requires_grad(value) || CategoryOf(graph.type(value).dtype) < Category::kFloat) return;
      if (!storage) storage.emplace(graph, /*is_subgraph=*/false);
      is_hidden[storage->Root(value)] = true;
    };
    for (const uint32_t index : EffectsOf(graph, id).writes) hide(graph.operand(id, index));
    if (reads_hidden) std::ranges::for_each(graph.results(id), hide);
  }
}

GradientPaths::Set GradientPaths::Distinct() {
  parts_.emplace_back(kEmpty, kEmpty);
  return static_cast<Set>(parts_.size() - 1);
}

void GradientPaths::Add(ValueId value, Set set) {
  if (graph_.type(value).requires_grad) sets_[value] = Union(sets_[value], set);
}

GradientPaths::Set GradientPaths::Union(Set a, Set b) {
  if (a > b) std::swap(a, b);
  if (a == kEmpty || a == b || a == parts_[b].first || a == parts_[b].second) return b;
  const auto [entry, is_new] = unions_.emplace(std::pair(a, b), static_cast<Set>(parts_.size()));
  if (is_new) parts_.emplace_back(a, b);
  return entry->second;
}

}  // namespace graphopt
