// Which saved values the backward can take rounded.
//
// A value tolerates rounding if every parameter that it reaches does, by the op table: a factor,
// but not a divisor or an operand of an equality. Values recomputed from it are followed until they
// meet a gradient. From there on the backward is linear, so a small relative error stays small,
// except where terms cancel (cancellations.h).
// Elementwise calls that depend on one value alone are judged together, as a curve (curves.h).
#pragma once

#include "ir/module.h"
#include "ops/op_table.h"
#include "passes/quantize/cancellations.h"

namespace graphopt {

class Tolerance {
 public:
  Tolerance(const OpTable& ops, const Backward& backward, bool repeats_attention);

  // A node of the backward that needs the value exact, or none.
  NodeId ExactUse(ValueId value) { return exact_uses_[value]; }
  bool IsGradient(NodeId node) { return is_gradient_[node]; }
  // Whether it is a convolution's backward, in which the offsets of the input's channels cancel.
  bool CancelsChannelOffsets(NodeId node) { return cancels_channel_offsets_[node]; }
  // For a value on a curve, the curve's argument is what is judged.
  bool IsOnCurve(ValueId value) { return static_cast<bool>(arguments_[value]); }
  // Whether it is fused attention that reads no rounded operand. Its backward takes the difference
  // of its value and its result, and goes by a log-sum-exp that fits only the exact scores.
  bool IsExactAttention(NodeId node);

 private:
  void FindCurves(const OpTable& ops);
  void JudgeOperands(NodeId id, Cancellations& cancellations);
  void Demand(ValueId value, NodeId exact_user);

  const Graph& graph_;
  const bool repeats_attention_;
  SideTable<NodeId, bool> is_gradient_, cancels_channel_offsets_;
  SideTable<ValueId, ValueId> arguments_;
  SideTable<ValueId, bool> is_steep_;
  SideTable<ValueId, NodeId> exact_uses_;
};

}  // namespace graphopt
