#include "ir/graph.h"

#include <algorithm>
#include <utility>

namespace graphopt {
namespace {

// A node inserted in a gap takes a small step into it, since more usually follow.
constexpr uint64_t kWideGap = uint64_t{1} << 32;
constexpr uint64_t kSmallStep = uint64_t{1} << 12;

// Growing copies an arena to fresh pages, whereas room that is only reserved costs nothing.
template <class T>
void MakeRoom(std::vector<T>& arena, size_t count) {
  if (arena.size() + count > arena.capacity()) arena.reserve(4 * (arena.size() + count));
}

}  // namespace

NodeId Graph::Insert(const Node& node, absl::Span<const ValueId> operands,
                     absl::Span<const Type* const> results, NodeId anchor) {
  const NodeId id{id_limit()};
  const Node added = node;  // It may lie in the arena.
  MakeRoom(nodes_, 1);
  MakeRoom(values_, results.size());
  if (added.returns_tuple) MakeRoom(result_labels_, results.size());
  nodes_.push_back({.node = added,
                    .first_result = static_cast<uint32_t>(values_.size()),
                    .num_results = static_cast<uint32_t>(results.size())});
  for (const Type* type : results) {
    values_.push_back({.type = type, .producer = id});
    if (!added.returns_tuple) continue;
    values_.back().label.index = static_cast<uint32_t>(result_labels_.size());
    result_labels_.push_back({.location = added.label.location, .origin = added.label.origin});
  }
  SetOperands(id, operands);
  Link(id, anchor);
  return id;
}

void Graph::Erase(NodeId id) {
  NodeSlot& slot = nodes_[id.index];
  for (uint32_t i = 0; i < slot.num_operands; ++i) Detach({slot.first_operand + i});
  (slot.previous ? nodes_[slot.previous.index].next : first_) = slot.next;
  (slot.next ? nodes_[slot.next.index].previous : last_) = slot.previous;
  slot.erased = true;
  // Without an origin it was only tried, and its results have nothing in their labels.
  if (slot.node.label.origin) return;
  for (uint32_t i = slot.num_results; i-- > 0;) {
    Id<Label>& label = values_[slot.first_result + i].label;
    if (!label || label.index + 1 != result_labels_.size()) break;
    result_labels_.pop_back();
    label = {};
  }
}

void Graph::SetOperands(NodeId id, absl::Span<const ValueId> operands) {
  NodeSlot& slot = nodes_[id.index];
  for (uint32_t i = 0; i < slot.num_operands; ++i) Detach({slot.first_operand + i});
  if (operands.size() > slot.num_operands) {
    slot.first_operand = static_cast<uint32_t>(uses_.size());
    MakeRoom(uses_, operands.size());
    std::fill_n(std::back_inserter(uses_), operands.size(), UseSlot{.user = id});
  }
  slot.num_operands = static_cast<uint32_t>(operands.size());
  for (uint32_t i = 0; i < slot.num_operands; ++i) Attach({slot.first_operand + i}, operands[i]);
}

void Graph::ReplaceUses(ValueId from, ValueId to) {
  if (from == to) return;
  values_[from.index].replacement = to;
  values_[to.index].replacement = {};
  while (const UseId use = values_[from.index].first_use) {
    Detach(use);
    Attach(use, to);
  }
}

ValueId Graph::Successor(ValueId value) const {
  while (const ValueId replacement = values_[value.index].replacement) value = replacement;
  return value;
}

void Graph::Reorder(absl::Span<const NodeId> order) {
  first_ = last_ = {};
  for (const NodeId id : order) Link(id, {});
}

const Label& Graph::label(ValueId value) const {
  const ValueSlot& slot = values_[value.index];
  return slot.label ? result_labels_[slot.label.index] : (*this)[slot.producer].label;
}

Label& Graph::label(ValueId value) { return const_cast<Label&>(std::as_const(*this).label(value)); }

void Graph::Link(NodeId id, NodeId anchor) {
  NodeSlot& slot = nodes_[id.index];
  slot.next = anchor;
  slot.previous = std::exchange(anchor ? nodes_[anchor.index].previous : last_, id);
  (slot.previous ? nodes_[slot.previous.index].next : first_) = id;

  const uint64_t before = slot.previous ? nodes_[slot.previous.index].order : 0;
  const uint64_t step =
      anchor ? std::min(kSmallStep, (nodes_[anchor.index].order - before) / 2) : kWideGap;
  slot.order = before + step;
  if (step == 0) SpreadOrderFrom(id);
}

// Relabels the shortest run of nodes that has room to spare, so the cost is amortized.
void Graph::SpreadOrderFrom(NodeId id) {
  const uint64_t base = nodes_[id.index].order;
  uint64_t count = 1;
  NodeId end = next(id);
  while (end && (nodes_[end.index].order - base) / count <= count) {
    end = next(end);
    ++count;
  }
  const uint64_t step = end ? (nodes_[end.index].order - base) / (count + 1) : kWideGap;
  for (uint64_t order = base + step; id != end; id = next(id), order += step) {
    nodes_[id.index].order = order;
  }
}

void Graph::Attach(UseId id, ValueId value) {
  UseSlot& use = uses_[id.index];
  use.value = value;
  use.previous = {};
  use.next = std::exchange(values_[value.index].first_use, id);
  if (use.next) uses_[use.next.index].previous = id;
  ++nodes_[producer(value).index].num_uses;
}

void Graph::Detach(UseId id) {
  const UseSlot& use = uses_[id.index];
  (use.previous ? uses_[use.previous.index].next : values_[use.value.index].first_use) = use.next;
  if (use.next) uses_[use.next.index].previous = use.previous;
  --nodes_[producer(use.value).index].num_uses;
}

}  // namespace graphopt
