#include "eval/footprint.h"

#include <algorithm>

#include "analysis/node_call.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

// Zero for a tensor that the evaluator would leave as a gap.
double BytesOf(const Type& type, const SizeBinding& sizes) {
  if (!type.is_tensor()) return 0;
  double extent = 1;
  try {
    for (int axis = 0; axis < type.rank(); ++axis) {
      const auto length = static_cast<double>(sizes.Resolve(type.shape[axis]));
      if (length <= 0) return 0;
      extent +=
          (length - 1) * std::max(0.0, static_cast<double>(sizes.Resolve(type.strides[axis])));
    }
  } catch (const Error&) {
    return 0;
  }
  return extent > kMaxElements ? 0 : extent * sizeof(double);
}

double PeakBytes(const Graph& graph, const SizeBinding& sizes) {
  SideTable<ValueId, ValueId> owners;    // Whose storage a value has.
  SideTable<ValueId, size_t> uses_left;  // Of an owner and its views.
  double live = 0, peak = 0;
  const auto release = [&](ValueId owner) {
    // The caller holds on to the inputs.
    if (--uses_left[owner] == 0 && graph[graph.producer(owner)].is_call())
      live -= BytesOf(graph.type(owner), sizes);
  };
  for (const NodeId id : graph.nodes()) {
    const ValueId viewed = ViewedOperand(graph, id);
    for (const ValueId result : graph.results(id)) {
      const ValueId owner = viewed ? owners[viewed] : result;
      owners[result] = owner;
      if (!viewed) live += BytesOf(graph.type(result), sizes);
      ++uses_left[owner];  // By this call.
      for ([[maybe_unused]] const Graph::UseId use : graph.uses(result)) ++uses_left[owner];
    }
    peak = std::max(peak, live);
    for (const ValueId result : graph.results(id)) release(owners[result]);
    for (const ValueId operand : graph.operands(id)) release(owners[operand]);
  }
  return peak;
}

}  // namespace

double PeakEvaluatorBytes(const Module& module, const SizeBinding& sizes) {
  const double forward = PeakBytes(module.graph, sizes);
  return module.backward ? forward + PeakBytes(module.backward->graph, sizes) : forward;
}

}  // namespace graphopt
