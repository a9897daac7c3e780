// Takes each channel's mean out of a convolution's input, so that only the rest is rounded.
//
// In a trained network many channels lie far from zero. After a batch norm the gradient adds up to
// nothing over a channel, so that offset drops out of the weight's gradient, but its rounding error
// does not. ResNet-50's gradients are off by 0.11 without this, and by 0.02 with it.
#pragma once

#include <optional>

#include "passes/quantize/tolerance.h"

namespace graphopt {

// What the backward asks of a saved value, and of what it recomputes from that.
struct ChannelUses {
  std::optional<int> axis;    // Of the stored tensor's channels, if their offsets cancel.
  bool reads_signs = false;   // As a ReLU's backward does.
  bool is_nonlinear = false;  // Another call needs small elements as precise as large ones.
};
// `received` are the backward's values for views of `stored`.
ChannelUses FindChannelUses(const Graph& backward, Tolerance& tolerance,
                            absl::Span<const ValueId> received, const Type& stored);

// x = rest + means. If `is_rectified`, x is nowhere negative, and its zeros and signs come back.
struct ChannelCentred {
  Arg rest, means;
};
ChannelCentred CentreChannels(const Term& x, int axis, bool is_rectified);
Term UncentreChannels(Builder& builder, const ChannelCentred& parts, DType dtype,
                      bool is_rectified);

}  // namespace graphopt
