// Presents a graph's node to the op table.
#pragma once

#include <string_view>

#include "ir/graph.h"
#include "ops/op.h"

namespace graphopt {

// Refs index a node's operands.
class OperandScope : public Scope {
 public:
  OperandScope(const Graph& graph, NodeId node) : graph_(graph), node_(node) {}
  const Type& type(Ref ref) const override { return graph_.type(value(ref)); }
  ValueId value(Ref ref) const { return graph_.operand(node_, ref.index); }

 private:
  const Graph& graph_;
  NodeId node_;
};

// A node that the table knows, as an Invocation.
class NodeCall : private OperandScope, public Invocation {
 public:
  NodeCall(const Graph& graph, NodeId node)
      : OperandScope(graph, node),
        Invocation(*graph[node].call->op, graph[node].call->args, *this, graph[node].mode) {}
  NodeCall(const NodeCall&) = delete;
  NodeCall& operator=(const NodeCall&) = delete;

  using Invocation::size;
  using Invocation::tensor;
  ValueId value(const Arg& arg) const { return OperandScope::value(arg.get<Ref>()); }
  ValueId operand(std::string_view name) const { return value((*this)[name]); }
};

// The op's short name; empty for a node that the table does not know.
inline std::string_view OpName(const Graph& graph, NodeId node) {
  const Call* call = graph[node].call;
  return call != nullptr ? std::string_view(call->op->name) : std::string_view();
}

// False for a node that the table does not know.
inline bool Is(const Graph& graph, NodeId node, Trait trait) {
  return graph[node].call != nullptr && graph[node].call->op->is(trait);
}

// Null unless the node is a matmul.
inline const MatmulForm* MatmulFormOf(const Graph& graph, NodeId node) {
  const Call* call = graph[node].call;
  return call != nullptr && call->op->matmul ? &*call->op->matmul : nullptr;
}

// Whether it is `mm`, `bmm`, or one of those with an addend. It multiplies its last two operands.
inline bool IsLoweredMatmul(const Graph& graph, NodeId node) {
  const MatmulForm* form = MatmulFormOf(graph, node);
  return form != nullptr && form->rank > 0;
}

// The op's full name, or else the target as it was written.
inline std::string_view TargetOf(const Node& node) {
  return node.call != nullptr ? node.call->op->schema.target : node.syntax->target;
}

// Whether the value is an input that holds several weights.
inline bool IsPack(const Graph& graph, ValueId value) {
  const Syntax* syntax = graph[graph.producer(value)].syntax;
  return syntax != nullptr && !syntax->members.empty();
}

// From the op table, else as declared, else the worst.
Effects EffectsOf(const Graph& graph, NodeId node);

// The operand whose storage the node's results most likely share, if any. For estimates only.
ValueId ViewedOperand(const Graph& graph, NodeId node);

// Whether nothing but its results would be missed: it has no effects, and cannot raise.
bool IsRemovable(const Graph& graph, NodeId node);

}  // namespace graphopt
