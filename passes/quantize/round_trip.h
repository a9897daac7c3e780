// The ways in which a value of the forward is saved in FP8, and restored in the backward.
#pragma once

#include "passes/quantize/fp8_codec.h"
#include "rewrite/pair_editor.h"

namespace graphopt {

// Each method stages the calls of both graphs, and returns the value of the backward.
struct RoundTrip {
  Arg Plain(const Term& wide) const;
  Arg Centred(const Term& wide) const;
  Arg ChannelCentred(const Term& wide, int axis, bool is_rectified) const;
  // A softmax's backward cancels an offset of its gradient only if the probabilities add up.
  Arg KeepingSums(const Term& wide, int axis) const;
  // Likewise a batch norm's does only if the columns of its centred input keep their means.
  Arg KeepingMeans(const Term& wide) const;

  PairEditor& editor;
  const Fp8Codec& codec;
  NodeId reader;  // It is restored right before this, so that only a few are ever wide at once.
};

}  // namespace graphopt
