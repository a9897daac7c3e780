// Finds where the backward takes a small difference of large terms, which magnifies their rounding.
//
// The backward of a softmax or a norm centres a gradient along an axis. An offset that an operand
// has along that axis then drops out of a matmul, but its rounding error does not: so it is with
// attention's keys and values. And terms that vary only as saved values do are compared as those
// would be by a subtraction: so it is with a cosine, or with soft targets.
#pragma once

#include "ir/graph.h"

namespace graphopt {

class Cancellations {
 public:
  Cancellations(const Graph& backward, SideTable<NodeId, bool>& is_gradient);

  // Whether the node must read this operand exact.
  bool Magnifies(NodeId node, ValueId operand);
  // Whether it adds up to about zero along its first axis, as after a batch norm's backward.
  bool IsCentredOverBatch(ValueId gradient);

 private:
  using Axes = uint64_t;  // The lowest bit is the last axis.
  // What makes the elements of a gradient differ, in the order in which these prevail.
  enum class Variation : uint8_t { kBroadcast, kSavedValues, kTangent };

  struct Facts {
    Axes summed = 0;        // It is a sum over these, perhaps scaled and broadcast.
    Axes was_centred = 0;   // It adds up to about zero along these.
    Axes gets_centred = 0;  // An offset along these is about to be taken out.
    Variation variation = Variation::kTangent;
    bool is_compared = false;  // With another term that varies only as saved values do.
  };

  Values GradientsOf(NodeId id);
  Variation VariationAt(ValueId gradient, NodeId user);
  void FollowAxes(NodeId id);
  void FollowVariation(NodeId id);
  void LookBack(NodeId id);

  const Graph& graph_;
  SideTable<NodeId, bool>& is_gradient_;
  SideTable<ValueId, Facts> facts_;
};

}  // namespace graphopt
