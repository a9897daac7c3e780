#include "analysis/liveness.h"

#include <absl/container/flat_hash_set.h>

#include "analysis/node_call.h"

namespace graphopt {

Liveness::Liveness(const Graph& graph, const Schedule& schedule,
                   const std::function<double(const Type&)>& bytes_of)
    : graph_(graph) {
  SideTable<NodeId, NodeId> leaders;
  for (const absl::Span<const NodeId> group : schedule.groups) {
    for (const NodeId member : group.subspan(1)) leaders[member] = group.front();
  }
  const auto run = [&](NodeId id) {
    if (!leaders[id]) allocated_.push_back(0);
    const size_t step = steps_[id] = allocated_.size() - 1;
    for (const ValueId operand : graph.operands(id)) buffers_[BaseOf(operand)].last_use = step;
    const ValueId viewed = ViewedOperand(graph, id);
    for (const ValueId result : graph.results(id)) {
      const ValueId base = viewed        ? BaseOf(viewed)
                           : leaders[id] ? graph.result(leaders[id])
                                         : result;
      bases_[result] = base;
      if (viewed) continue;
      if (base == result) all_bases_.push_back(base);
      const double bytes = bytes_of(graph.type(result));
      buffers_[base].bytes += bytes;
      buffers_[base].last_use = step;
      (graph[id].is_call() ? allocated_.back() : input_bytes_) += bytes;
    }
  };
  std::ranges::for_each(schedule.order, run);
  if (!schedule.order.empty()) return;
  for (const NodeId id : graph.nodes()) run(id);
}

std::vector<double> Liveness::LiveBytes(Inputs inputs) {
  std::vector<double> freed(allocated_.size()), live;
  for (const ValueId base : all_bases_) {
    if (inputs == Inputs::kFreedAfterLastUse || !IsInput(base))
      freed[buffers_[base].last_use] += buffers_[base].bytes;
  }
  live.reserve(allocated_.size());
  for (size_t step = 0; step < allocated_.size(); ++step)
    live.push_back((step == 0 ? 0 : live.back() - freed[step - 1]) + allocated_[step]);
  return live;
}

double SavedBytes(const Module& module) {
  if (!module.backward) return 0;
  Liveness liveness(module.graph);
  absl::flat_hash_set<ValueId> counted;
  double bytes = 0;
  for (size_t i = 0; i < module.backward->saved.size(); ++i) {
    const ValueId value = module.saved_value(i);
    if (!liveness.IsInput(value) && counted.insert(liveness.BaseOf(value)).second)
      bytes += liveness.BytesOfBuffer(value);
  }
  return bytes;
}

}  // namespace graphopt
