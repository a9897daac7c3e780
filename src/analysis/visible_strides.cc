#include "analysis/visible_strides.h"

#include "analysis/node_call.h"

namespace graphopt {
namespace {

StrideUse UseOf(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.call == nullptr) return StrideUse::kObserved;
  const StrideUse use = node.call->op->stride_use;
  // We could not work out what new strides would make of a recorded type.
  if (node.has_recorded_types && use != StrideUse::kIgnored) return StrideUse::kObserved;
  if (use != StrideUse::kChannelsLast) return use;
  const auto has_channels = [&](ValueId value) {
    return graph.type(value).rank() == 4 || graph.type(value).rank() == 5;
  };
  const bool applies = graph.num_results(id) > 0 && has_channels(graph.result(id));
  return applies || std::ranges::any_of(graph.operands(id), has_channels) ? StrideUse::kPropagated
                                                                          : StrideUse::kIgnored;
}

}  // namespace

VisibleStrides::VisibleStrides(const Graph& graph, Storage& storage)
    : graph_(graph), storage_(storage) {
  for (const NodeId id : graph.nodes()) OnInsert(id);
}

void VisibleStrides::OnInsert(NodeId node) {
  if (graph_.num_operands(node) == 0) return;
  const StrideUse use = UseOf(graph_, node);
  const ValueId first = graph_.operand(node, 0);
  if (use == StrideUse::kObserved ||
      (use == StrideUse::kViewOrCopy && (storage_.IsWritten(first) || storage_.Escapes(first)))) {
    for (const ValueId operand : graph_.operands(node)) Expose(operand, node);
  }
}

void VisibleStrides::OnReplace(ValueId old_value, ValueId new_value) {
  if (const NodeId observer = observers_[old_value]) Expose(new_value, observer);
}

void VisibleStrides::Expose(ValueId value, NodeId observer) {
  for (open_ = {value}; !open_.empty();) {
    const ValueId current = open_.back();
    open_.pop_back();
    if (observers_[current]) continue;
    observers_[current] = observer;
    const NodeId producer = graph_.producer(current);
    if (std::exchange(has_visible_result_[producer], true)) continue;
    if (UseOf(graph_, producer) == StrideUse::kIgnored) continue;
    std::ranges::copy(graph_.operands(producer), std::back_inserter(open_));
  }
}

}  // namespace graphopt
