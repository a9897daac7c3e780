// Finds a value of the backward that can be saved in place of one that tolerates no rounding.
//
// If all that the backward does with x is `x - mean` or `cos(x)`, the forward can do that instead.
// The result tolerates rounding where x does not, since a difference or a sine is what magnifies
// it.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "passes/quantize/tolerance.h"
#include "rewrite/pair_editor.h"

namespace graphopt {

class Substitutes {
 public:
  Substitutes(PairEditor& editor, Tolerance& tolerance);

  // A value of the backward, or none.
  ValueId For(ValueId received) const;
  // Stages it in the forward, after the last use of `sent` there.
  Arg ComputeInForward(ValueId substitute, ValueId sent);

 private:
  // Its nodes in the backward from last to first, down to the saved values. Empty if the forward
  // cannot repeat them.
  std::vector<NodeId> Recipe(ValueId value) const;

  PairEditor& editor_;
  Tolerance& tolerance_;
  const Graph& backward_;
  absl::flat_hash_map<ValueId, ValueId> senders_;
};

}  // namespace graphopt
