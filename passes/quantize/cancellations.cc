#include "passes/quantize/cancellations.h"

#include <algorithm>

#include "ops/entries/common/lanes.h"
#include "passes/quantize/calls.h"

namespace graphopt {
namespace {

uint64_t BitOf(const Type& type, int axis) { return uint64_t{1} << (type.rank() - 1 - axis); }

uint64_t BitsOf(const Type& type, const std::vector<int>& axes) {
  uint64_t bits = 0;
  for (const int axis : axes) bits |= axis < type.rank() ? BitOf(type, axis) : 0;
  return bits;
}

// The axes along which one of PyTorch's backward kernels centres its gradient.
uint64_t CentredByKernel(const Graph& graph, NodeId id) {
  const std::string_view name = OpName(graph, id);
  const bool is_softmax = name.ends_with("softmax_backward_data");
  if (!is_softmax && !name.ends_with("norm_backward")) return 0;
  const Type& gradient = graph.type(graph.operand(id, 0));
  if (is_softmax) return BitsOf(gradient, {NodeCall(graph, id).axis("dim")});
  return IsRowNormBackward(graph, id) ? 1 : BitsOf(gradient, {0});
}

// The same axes on the other side of a call that keeps its elements apart.
uint64_t Carry(const Graph& graph, NodeId id, uint64_t axes, const Type& from, const Type& to) {
  if (axes == 0 || !to.is_tensor()) return 0;
  const bool permutes = graph[id].call->op->layout_kind == LayoutKind::kPermute;
  const auto steps = [&](const Type& type) {
    return permutes ? type.strides : ContiguousStrides(type.shape);
  };
  const Shape before = steps(from), after = steps(to);
  uint64_t carried = 0;
  for (int i = 0; i < from.rank(); ++i) {
    if ((axes & BitOf(from, i)) == 0 || from.shape[i] == 1) continue;
    for (int j = 0; j < to.rank(); ++j) {
      if (from.shape[i] == to.shape[j] && before[i] == after[j]) carried |= BitOf(to, j);
    }
  }
  return carried;
}

}  // namespace

Cancellations::Cancellations(const Graph& backward, SideTable<NodeId, bool>& is_gradient)
    : graph_(backward), is_gradient_(is_gradient) {
  const auto is_followed = [&](NodeId id) {
    return is_gradient_[id] && graph_[id].call != nullptr && graph_.num_results(id) > 0;
  };
  for (const NodeId id : graph_.nodes()) {
    if (!is_followed(id)) continue;
    FollowAxes(id);
    FollowVariation(id);
  }
  for (const NodeId id : graph_.nodes_reversed()) {
    if (is_followed(id)) LookBack(id);
  }
}

bool Cancellations::Magnifies(NodeId node, ValueId operand) {
  if (!is_gradient_[node] || graph_.num_results(node) == 0) return false;
  const Facts result = facts_[graph_.result(node)];
  if (result.is_compared) return true;
  if (!IsLoweredMatmul(graph_, node)) return false;
  constexpr Axes kColumns = 1, kRows = 2;
  const uint32_t count = graph_.num_operands(node);
  const ValueId left = graph_.operand(node, count - 2), right = graph_.operand(node, count - 1);
  return (operand == right && ((facts_[left].was_centred | result.gets_centred) & kColumns) != 0) ||
         (operand == left && ((facts_[right].was_centred | result.gets_centred) & kRows) != 0);
}

bool Cancellations::IsCentredOverBatch(ValueId gradient) {
  return (facts_[gradient].was_centred & BitsOf(graph_.type(gradient), {0})) != 0;
}

Values Cancellations::GradientsOf(NodeId id) {
  Values gradients;
  std::ranges::copy_if(graph_.operands(id), std::back_inserter(gradients),
                       [&](ValueId operand) { return is_gradient_[graph_.producer(operand)]; });
  return gradients;
}

void Cancellations::FollowAxes(NodeId id) {
  const Values gradients = GradientsOf(id);
  Axes centred = CentredByKernel(graph_, id), summed = 0;
  const auto is_sum = [&](ValueId gradient) { return facts_[gradient].summed != 0; };
  if (IsSum(graph_, id)) {
    const NodeCall call(graph_, id);
    summed = BitsOf(call.input(), WorkingAxes(call));
  } else if (KeepsElementsApart(graph_, id)) {
    // Where the kernel is spelled out, a gradient meets its own sum.
    Axes& axes = std::ranges::all_of(gradients, is_sum) ? summed : centred;
    for (const ValueId gradient : gradients) axes |= facts_[gradient].summed;
  }
  for (const ValueId gradient : gradients) facts_[gradient].gets_centred |= centred;
  for (const ValueId result : graph_.results(id)) {
    Axes carried = 0;
    for (const ValueId gradient : KeepsElementsApart(graph_, id) ? gradients : Values()) {
      carried |= Carry(graph_, id, facts_[gradient].was_centred, graph_.type(gradient),
                       graph_.type(result));
    }
    facts_[result].summed = summed;
    facts_[result].was_centred = centred | carried;
  }
}

Cancellations::Variation Cancellations::VariationAt(ValueId gradient, NodeId user) {
  const Type &type = graph_.type(gradient), &result = graph_.type(graph_.result(user));
  const bool is_broadcast =
      std::ranges::count(type.strides, Size(0)) > 0 ||
      (graph_[user].call->op->is(Trait::kPointwise) && type.numel() != result.numel());
  return is_broadcast ? Variation::kBroadcast : facts_[gradient].variation;
}

void Cancellations::FollowVariation(NodeId id) {
  const bool is_kernel = CentredByKernel(graph_, id) != 0;
  if (!is_kernel && !KeepsElementsApart(graph_, id)) return;
  const ValueId result = graph_.result(id);
  const bool is_elementwise = graph_[id].call->op->is(Trait::kPointwise);
  Variation variation = Variation::kBroadcast;
  Values terms;
  for (const ValueId operand : graph_.operands(id)) {
    const Type& type = graph_.type(operand);
    if (is_gradient_[graph_.producer(operand)]) {
      const Variation own = VariationAt(operand, id);
      if (own == Variation::kSavedValues) terms.push_back(operand);
      variation = std::max(variation, own);
    } else if (is_elementwise && IsFloat(type.dtype) &&
               type.numel() == graph_.type(result).numel()) {
      variation = std::max(variation, Variation::kSavedValues);
    }
  }
  if (variation == Variation::kTangent) return;
  // The two terms of a square's derivative are one value, and `fma` makes its other term itself.
  const bool has_two = is_elementwise && !terms.empty() &&
                       (terms.front() != terms.back() || OpName(graph_, id) == "prims.fma");
  facts_[result].is_compared = has_two || (is_kernel && !terms.empty());
  for (const ValueId each : graph_.results(id)) facts_[each].variation = variation;
}

void Cancellations::LookBack(NodeId id) {
  const bool keeps_apart = KeepsElementsApart(graph_, id);
  for (const ValueId gradient : GradientsOf(id)) {
    for (const ValueId result : graph_.results(id)) {
      const Facts after = facts_[result];
      if (after.is_compared && VariationAt(gradient, id) == Variation::kSavedValues)
        facts_[gradient].is_compared = true;
      if (!keeps_apart) continue;
      facts_[gradient].gets_centred |=
          Carry(graph_, id, after.gets_centred, graph_.type(result), graph_.type(gradient));
    }
  }
}

}  // namespace graphopt
