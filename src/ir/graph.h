// A graph: nodes and values in arenas, with O(1) use lists and a linked order.
//
// Ids are never reused, and an erased node stays readable. Adding a node invalidates references
// into the graph, but not ids. Passes change a graph through the Rewriter, never directly.
#pragma once

#include <absl/container/inlined_vector.h>
#include <absl/types/span.h>

#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "ir/call.h"
#include "ir/id.h"
#include "ir/type.h"

namespace graphopt {

using Values = absl::InlinedVector<ValueId, 4>;
using Types = absl::InlinedVector<const Type*, 2>;

// Who a node is, and where it comes from. The text lives in the program's Pool.
struct Label {
  std::string_view name;  // Empty until a new node is written out.
  std::string_view meta;  // JSON, or empty.
  LocationId location;
  OriginId origin;
};

struct Node {
  const Call* call = nullptr;      // Null unless the op table knows the node.
  const Syntax* syntax = nullptr;  // Null once the node is spelled as its `call`.
  Mode mode;
  bool returns_tuple = false;
  // Its result types are the file's word, or its operands' are unreliable: neither is inferred
  // again.
  bool has_recorded_types = false;
  Label label;

  NodeKind kind() const { return syntax != nullptr ? syntax->kind : NodeKind::kCallFunction; }
  bool is_call() const { return kind() >= NodeKind::kCallFunction && kind() != NodeKind::kOutput; }
};

struct Use {
  NodeId user;
  uint32_t operand;
};

// Walks a linked list. `next` is read lazily, so the loop's body may change what follows.
template <class Cursor, class Next>
struct Chain {
  Cursor cursor;
  Next next;

  Chain begin() const { return *this; }
  std::default_sentinel_t end() const { return {}; }
  bool operator==(std::default_sentinel_t) const { return !cursor; }
  Cursor operator*() const { return cursor; }
  void operator++() { cursor = next(cursor); }
};

class Graph {
 public:
  struct Subgraph;
  using UseId = Id<struct UseTag>;

  // Adds a node before `anchor`, or at the end without one.
  NodeId Insert(const Node& node, absl::Span<const ValueId> operands,
                absl::Span<const Type* const> results, NodeId anchor = {});
  // The node's results must have no uses.
  void Erase(NodeId id);
  void SetOperands(NodeId id, absl::Span<const ValueId> operands);
  void ReplaceUses(ValueId from, ValueId to);
  // The value that has the uses of `value` now, after any number of replacements.
  ValueId Successor(ValueId value) const;
  // `order` holds every live node once.
  void Reorder(absl::Span<const NodeId> order);

  const Node& operator[](NodeId id) const { return nodes_[id.index].node; }
  Node& operator[](NodeId id) { return nodes_[id.index].node; }
  bool is_erased(NodeId id) const { return nodes_[id.index].erased; }
  // Ids below this have been handed out.
  uint32_t id_limit() const { return static_cast<uint32_t>(nodes_.size()); }

  NodeId first() const { return first_; }
  NodeId last() const { return last_; }
  NodeId next(NodeId id) const { return nodes_[id.index].next; }
  NodeId previous(NodeId id) const { return nodes_[id.index].previous; }
  bool Precedes(NodeId a, NodeId b) const { return nodes_[a.index].order < nodes_[b.index].order; }
  auto nodes() const {
    const auto step = [this](NodeId id) { return next(id); };
    return Chain<NodeId, decltype(step)>{first_, step};
  }
  auto nodes_reversed() const {
    const auto step = [this](NodeId id) { return previous(id); };
    return Chain<NodeId, decltype(step)>{last_, step};
  }

  uint32_t num_operands(NodeId id) const { return nodes_[id.index].num_operands; }
  ValueId operand(NodeId id, uint32_t index) const {
    return uses_[nodes_[id.index].first_operand + index].value;
  }
  auto operands(NodeId id) const {
    return std::views::iota(0U, num_operands(id)) |
           std::views::transform([this, id](uint32_t index) { return operand(id, index); });
  }

  uint32_t num_results(NodeId id) const { return nodes_[id.index].num_results; }
  ValueId result(NodeId id, uint32_t index = 0) const {
    return {nodes_[id.index].first_result + index};
  }
  auto results(NodeId id) const {
    return std::views::iota(0U, num_results(id)) |
           std::views::transform([this, id](uint32_t index) { return result(id, index); });
  }

  NodeId producer(ValueId value) const { return values_[value.index].producer; }
  uint32_t result_index(ValueId value) const { return value.index - result(producer(value)).index; }
  const Type& type(ValueId value) const { return *values_[value.index].type; }
  void set_type(ValueId value, const Type* type) { values_[value.index].type = type; }

  // One of several results has its own label, that of the `getitem` which picks it. A lone result
  // has its node's.
  const Label& label(ValueId value) const;
  Label& label(ValueId value);

  bool has_uses(ValueId value) const { return static_cast<bool>(values_[value.index].first_use); }
  bool has_one_use(ValueId value) const {
    return has_uses(value) && !uses_[values_[value.index].first_use.index].next;
  }
  bool is_used(NodeId id) const { return nodes_[id.index].num_uses > 0; }
  uint32_t num_uses(NodeId id) const { return nodes_[id.index].num_uses; }
  // In no particular order, but the same on every run.
  auto uses(ValueId value) const {
    const auto step = [this](UseId id) { return uses_[id.index].next; };
    return Chain<UseId, decltype(step)>{values_[value.index].first_use, step};
  }
  Use operator[](UseId id) const {
    const NodeId user = uses_[id.index].user;
    return {user, id.index - nodes_[user.index].first_operand};
  }

  std::vector<Subgraph> subgraphs;

 private:
  struct NodeSlot {
    Node node;
    uint64_t order = 0;  // Increases along the list, with gaps.
    NodeId previous, next;
    uint32_t first_operand = 0, num_operands = 0;
    uint32_t first_result = 0, num_results = 0;
    uint32_t num_uses = 0;  // Of all results together.
    bool erased = false;
  };
  struct ValueSlot {
    const Type* type;
    NodeId producer;
    UseId first_use;
    Id<Label> label;
    ValueId replacement;
  };
  struct UseSlot {
    ValueId value;
    NodeId user;
    UseId previous, next;
  };

  void Link(NodeId id, NodeId anchor);
  void SpreadOrderFrom(NodeId id);
  void Attach(UseId id, ValueId value);
  void Detach(UseId id);

  std::vector<NodeSlot> nodes_;
  std::vector<ValueSlot> values_;
  std::vector<UseSlot> uses_;
  std::vector<Label> result_labels_;
  NodeId first_, last_;
};

struct Graph::Subgraph {
  std::string name;
  Graph graph;
};

}  // namespace graphopt
