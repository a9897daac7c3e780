#include "passes/quantize/tolerance.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "passes/quantize/calls.h"
#include "passes/quantize/curves.h"

namespace graphopt {
namespace {

// The number that fills the value, if it is made of one.
std::optional<double> FillOf(const Graph& graph, ValueId value) {
  const Call* call = graph[graph.producer(value)].call;
  if (call == nullptr) return std::nullopt;
  const int index = std::max(call->op->schema.Find("fill_value"), call->op->schema.Find("s"));
  if (index < 0) return std::nullopt;
  const Arg& fill = call->args[index];
  const bool is_number = fill.is<Float>() || (fill.is<Size>() && fill.get<Size>().is_constant());
  return is_number ? std::optional(ToNumber(fill)) : std::nullopt;
}

bool MayExtendCurve(const Graph& graph, NodeId id) {
  const Call* call = graph[id].call;
  if (call == nullptr || !call->op->is(Trait::kPointwise)) return false;
  const Type& result = graph.type(graph.result(id));
  // A sine starts a curve of its own, so that it can be saved in its argument's place.
  const bool starts_anew = call->op->is(Trait::kRoundsBetter) && call->args.size() == 1;
  return result.is_tensor() && IsFloat(result.dtype) && !starts_anew;
}

}  // namespace

Tolerance::Tolerance(const OpTable& ops, const Backward& backward, bool repeats_attention)
    : graph_(backward.graph), repeats_attention_(repeats_attention) {
  for (const NodeId tangent : backward.tangents) {
    if (tangent) is_gradient_[tangent] = true;
  }
  for (const NodeId id : graph_.nodes()) {
    for (const ValueId operand : graph_.operands(id)) {
      if (is_gradient_[graph_.producer(operand)]) is_gradient_[id] = true;
    }
  }
  FindCurves(ops);
  Cancellations cancellations(graph_, is_gradient_);
  for (const NodeId id : graph_.nodes_reversed()) {
    if (graph_[id].is_call() && !(graph_.num_results(id) == 1 && IsOnCurve(graph_.result(id))))
      JudgeOperands(id, cancellations);
  }
}

bool Tolerance::IsExactAttention(NodeId node) {
  if (!IsAttention(graph_, node)) return false;
  const bool can_repeat = !is_gradient_[node] || graph_[node].call->op->rounding_form;
  return !repeats_attention_ || !can_repeat;
}

void Tolerance::FindCurves(const OpTable& ops) {
  Curves curves(ops);
  SideTable<ValueId, CurveId> curve_of;
  for (const NodeId id : graph_.nodes()) {
    if (is_gradient_[id] || !MayExtendCurve(graph_, id)) continue;
    absl::flat_hash_set<ValueId> arguments;
    std::vector<CurveId> operands;
    for (const ValueId operand : graph_.operands(id)) {
      if (const std::optional<double> fill = FillOf(graph_, operand)) {
        operands.push_back(curves.Constant(*fill));
        continue;
      }
      arguments.insert(IsOnCurve(operand) ? arguments_[operand] : operand);
      operands.push_back(IsOnCurve(operand) ? curve_of[operand] : Curves::kIdentity);
    }
    if (arguments.size() != 1) continue;
    const CurveId curve = curves.Apply(*graph_[id].call, operands);
    if (!curve) continue;
    const ValueId result = graph_.result(id);
    arguments_[result] = *arguments.begin();
    curve_of[result] = curve;
    is_steep_[result] = !curves.IsSmooth(curve);
  }
}

void Tolerance::JudgeOperands(NodeId id, Cancellations& cancellations) {
  if (graph_[id].call == nullptr) {
    for (const ValueId operand : graph_.operands(id)) Demand(operand, id);
    return;
  }
  const NodeCall call(graph_, id);
  cancels_channel_offsets_[id] = HasParameter(graph_, id, "groups") &&
                                 HasParameter(graph_, id, "grad_output") &&
                                 cancellations.IsCentredOverBatch(call.operand("grad_output"));
  // A mask, or a statistic that is taken of the rounded operands, is exact for those.
  NodeId downstream;
  for (const ValueId result : graph_.results(id)) {
    const bool is_statistic =
        graph_.result_index(result) >= std::max<size_t>(call.op().differentiable_results, 1);
    if (is_gradient_[id] || is_statistic || !IsFloat(graph_.type(result).dtype)) continue;
    if (exact_uses_[result]) downstream = exact_uses_[result];
  }
  // Batching may stack a saved value with a gradient, which hides what becomes of it.
  const bool mixes_with_gradient = is_gradient_[id] && Is(graph_, id, Trait::kConcat);
  for (size_t i = 0; i < call.args().size(); ++i) {
    const std::string_view name = call.op().schema.parameters[i].name;
    const bool is_tolerant =
        ToleratesRounding(call, name) && !IsExactAttention(id) && !mixes_with_gradient;
    call.args()[i].ForEachRef([&](Ref ref) {
      const ValueId operand = call.value(ref);
      Demand(operand, is_tolerant && !cancellations.Magnifies(id, operand) ? downstream : id);
    });
  }
}

// Records a use of the value, which needs it exact unless `exact_user` is none.
void Tolerance::Demand(ValueId value, NodeId exact_user) {
  if (!exact_user && is_steep_[value]) exact_user = graph_.producer(value);
  if (!exact_user) return;
  const ValueId judged = IsOnCurve(value) ? arguments_[value] : value;
  exact_uses_[judged] = exact_user;
}

}  // namespace graphopt
