#include "analysis/recorded_types.h"

#include <algorithm>

#include "analysis/node_call.h"
#include "analysis/storage.h"

namespace graphopt {
namespace {

// Writing a tensor that requires a gradient into one that does not makes all its aliases require
// one, which their types cannot say. And a file may leave the flag off an unknown op's result.
void MarkHiddenGradients(Graph& graph) {
  const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
  const auto is_unknown = [&](ValueId value) {
    return graph.type(value).kind == Type::Kind::kUnknown;
  };
  SideTable<ValueId, bool> is_suspect;  // Of unknown type, and made from what requires a gradient.
  const auto may_require_grad = [&](ValueId value) {
    return requires_grad(value) || is_suspect[value];
  };
  std::optional<Storage> storage;  // Most graphs never need it.
  SideTable<ValueId, bool> is_hidden;
  for (const NodeId id : graph.nodes()) {
    const bool reads_hidden =
        storage && std::ranges::any_of(graph.operands(id), [&](ValueId value) {
          return !requires_grad(value) && is_hidden[storage->Root(value)];
        });
    if (!graph[id].is_call() ||
        !(reads_hidden || std::ranges::any_of(graph.operands(id), may_require_grad)))
      continue;
    graph[id].has_recorded_types |= reads_hidden;
    if (!graph[id].mode.grad) continue;
    const auto hide = [&](ValueId value) {
      const Type& type = graph.type(value);
      if (!type.is_tensor() || type.requires_grad || CategoryOf(type.dtype) < Category::kFloat)
        return;
      if (!storage) storage.emplace(graph, /*is_subgraph=*/false);
      is_hidden[storage->Root(value)] = true;
    };
    for (const ValueId result : graph.results(id)) is_suspect[result] = is_unknown(result);
    const Effects effects = EffectsOf(graph, id);
    for (const uint32_t index : effects.writes) hide(graph.operand(id, index));
    // Where a file states a barrier's types, it states those after it too.
    if (effects.barrier && std::ranges::any_of(graph.results(id), is_unknown))
      std::ranges::for_each(graph.operands(id), hide);
    if (reads_hidden || graph[id].call == nullptr) std::ranges::for_each(graph.results(id), hide);
  }
}

// For channels-last operands, the strides that PyTorch traces for some ops, such as group norm, are
// not those that its kernels return. So a `contiguous` after an op without a rule may be needed.
// Where a rule disagrees with the trace, as for a batch norm of a transpose, any layout is suspect.
void MarkTracedStrides(Graph& graph) {
  SideTable<NodeId, bool> is_unreliable;
  const auto has_unreliable_strides = [&](ValueId value) {
    return is_unreliable[graph.producer(value)];
  };
  for (const NodeId id : graph.nodes()) {
    Node& node = graph[id];
    const bool ignores_strides =
        node.call != nullptr && node.call->op->stride_use == StrideUse::kIgnored;
    if (!node.is_call() || ignores_strides) continue;
    const auto is_suspect = [&](ValueId value) {
      const Type& type = graph.type(value);
      return type.is_tensor() && !type.is_contiguous() &&
             (node.call != nullptr || (type.rank() >= 4 && type.strides[1] == 1));
    };
    if (std::ranges::any_of(graph.operands(id), has_unreliable_strides) ||
        (node.has_recorded_types && std::ranges::any_of(graph.operands(id), is_suspect))) {
      node.has_recorded_types = true;
      is_unreliable[id] = OpName(graph, id) != "contiguous";
    }
  }
}

}  // namespace

void MarkUnreliableTypes(Graph& graph) {
  MarkHiddenGradients(graph);
  MarkTracedStrides(graph);  // It goes by the other's marks.
}

void ReviewUnreliableTypes(Graph& graph, Typer& typer) {
  for (const NodeId id : graph.nodes()) {
    Node& node = graph[id];
    if (node.call == nullptr || !node.has_recorded_types) continue;
    const Typing& typing = typer.Infer(node.call, node.mode, TypesOf(graph, graph.operands(id)));
    node.has_recorded_types =
        !typing.undecided.empty() || typing.results != TypesOf(graph, graph.results(id));
  }
  MarkUnreliableTypes(graph);
}

}  // namespace graphopt
