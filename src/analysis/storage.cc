#include "analysis/storage.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

bool MayHoldTensors(const Type& type) {
  return type.is_tensor() || type.kind == Type::Kind::kUnknown;
}

bool MaySeeOffsets(const Node& node) {
  if (node.call == nullptr) return node.is_call();
  const Op& op = *node.call->op;
  // A plugin's rules do not say what its kernel needs, unless it takes any strides.
  if (op.is(Trait::kCustom)) return op.stride_use == StrideUse::kObserved;
  return !op.type_rule && !op.definition();
}

bool MaySaveOperands(const Graph& graph, NodeId id, const Effects& effects) {
  const Node& node = graph[id];
  const bool is_view = !effects.aliases.empty() && effects.writes.empty();
  if (node.call == nullptr || !node.mode.grad || node.call->op->is(Trait::kSavesNoOperand) ||
      is_view)
    return false;
  const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
  return std::ranges::any_of(graph.results(id), requires_grad) ||
         (!effects.writes.empty() && std::ranges::any_of(graph.operands(id), requires_grad));
}

}  // namespace

Storage::Storage(const Graph& graph, bool is_subgraph) : graph_(graph) {
  absl::flat_hash_map<std::string_view, ValueId> groups;
  ValueId attribute;
  uint32_t region = 0;
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph[id];
    regions_[id] = region;
    if (node.kind() == NodeKind::kPlaceholder || node.kind() == NodeKind::kGetAttr) {
      const ValueId value = graph.result(id);
      Of(value).is_external = true;
      if (node.kind() == NodeKind::kGetAttr) {  // Two names may lead to one tensor.
        if (attribute) Merge(value, attribute);
        attribute = value;
      } else if (const std::string_view group = node.syntax->alias_group;
                 is_subgraph || !group.empty()) {
        Merge(value, groups.emplace(is_subgraph ? "" : group, value).first->second);
      }
      continue;
    }
    const Effects effects = EffectsOf(graph, id);
    Record(id, effects);
    // What a barrier returned may be an input that it reached some other way.
    const auto is_exposed = [&](uint32_t operand) { return IsExposed(graph.operand(id, operand)); };
    if (effects.barrier || std::ranges::any_of(effects.writes, is_exposed)) regions_[id] = ++region;
  }
}

ValueId Storage::Root(ValueId value) {
  ValueId root = value;
  while (const ValueId parent = classes_[root].parent) root = parent;
  while (value != root) value = std::exchange(classes_[value].parent, root);
  return root;
}

bool Storage::IsWrittenAfter(ValueId value, NodeId node) {
  const NodeId write = Of(value).last_write;
  return write && (graph_.is_erased(write) || !graph_.Precedes(write, node));
}

bool Storage::CanShare(ValueId value, ValueId other) {
  const NodeId definition = graph_.producer(value);
  if (IsWrittenAfter(value, definition) || Escapes(value) || OffsetObserver(value) ||
      IsWrittenAfter(other, definition) || WouldSaveCallers(value, other)) {
    return false;
  }
  if (IsExternal(other) && IsWritten(other)) return false;
  return !IsExternal(other) || Of(value).last_region <= regions_[definition];
}

void Storage::OnInsert(NodeId node) {
  const uint32_t region = graph_.previous(node) ? regions_[graph_.previous(node)] : 0;
  regions_[node] = region;
  Record(node, EffectsOf(graph_, node));
}

void Storage::OnReplace(ValueId old_value, ValueId new_value) {
  Merge(old_value, new_value);
  if (IsReturned(old_value)) is_returned_[new_value] = true;
  for (SideTable<ValueId, NodeId>* marks : {&offset_observers_, &savers_}) {
    if (const NodeId reader = (*marks)[old_value]) MarkWithSources(*marks, new_value, reader);
  }
}

void Storage::Record(NodeId node, const Effects& effects) {
  // On a GPU, an operand's alignment decides which random number each element gets.
  const bool sees_offsets =
      MaySeeOffsets(graph_[node]) || (effects.random && graph_.num_operands(node) > 0 &&
                                      graph_.type(graph_.operand(node, 0)).device != "cpu");
  const bool saves = MaySaveOperands(graph_, node, effects);
  for (const ValueId operand : graph_.operands(node)) {
    if (sees_offsets) MarkWithSources(offset_observers_, operand, node);
    if (saves) MarkWithSources(savers_, operand, node);
    Class& storage = Of(operand);
    storage.last_region = std::max(storage.last_region, regions_[node]);
    if (node == graph_.last()) storage.escapes = is_returned_[operand] = true;
    if (effects.barrier) Expose(operand, node);
  }
  if (effects.barrier) {
    for (const ValueId result : graph_.results(node)) Expose(result, node);
    if (exposed_) Expose(exposed_, node);
  }
  for (const uint32_t index : effects.aliases) {
    const ValueId operand = graph_.operand(node, index);
    for (const ValueId result : graph_.results(node)) {
      if (MayHoldTensors(graph_.type(result))) Merge(result, operand);
    }
    // A view without a rule may see its operand's offset, or reach all of the storage.
    const Call* call = graph_[node].call;
    if (call == nullptr || (!call->op->type_rule && !call->op->expansion()))
      Of(operand).escapes = true;
  }
  for (const uint32_t index : effects.writes) {
    Class& storage = Of(graph_.operand(node, index));
    storage.last_write = Later(storage.last_write, node);
  }
}

void Storage::MarkWithSources(SideTable<ValueId, NodeId>& marks, ValueId value, NodeId reader) {
  for (absl::InlinedVector<ValueId, 2> open = {value}; !open.empty();) {
    value = open.back();
    open.pop_back();
    if (marks[value]) continue;
    marks[value] = reader;
    const NodeId producer = graph_.producer(value);
    for (const uint32_t index : EffectsOf(graph_, producer).aliases)
      open.push_back(graph_.operand(producer, index));
  }
}

void Storage::Expose(ValueId value, NodeId barrier) {
  if (!MayHoldTensors(graph_.type(value))) return;
  if (exposed_) Merge(value, exposed_);
  exposed_ = value;
  Class& storage = Of(value);
  storage.escapes = true;
  storage.last_write = Later(storage.last_write, barrier);
}

void Storage::Merge(ValueId a, ValueId b) {
  const ValueId first = Root(a), second = Root(b);
  if (first == second) return;
  const ValueId root = std::min(first, second), merged = std::max(first, second);
  const Class gone = std::exchange(classes_[merged], {.parent = root});
  Class& kept = classes_[root];
  kept.last_write = Later(kept.last_write, gone.last_write);
  kept.last_region = std::max(kept.last_region, gone.last_region);
  kept.escapes |= gone.escapes;
  kept.is_external |= gone.is_external;
}

// A write that was rewritten has lost its place, so it counts as the last of all.
NodeId Storage::Later(NodeId a, NodeId b) const {
  if (!a || !b) return a ? a : b;
  return graph_.is_erased(a) || (!graph_.is_erased(b) && graph_.Precedes(b, a)) ? a : b;
}

}  // namespace graphopt
