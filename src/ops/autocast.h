// How autocast treats the calls within a composite op.
#pragma once

#include "ops/op.h"

namespace graphopt {

// Where autocast casts an op's operands, it is switched off for the calls that the op then makes.
inline Mode ModeWithin(const Invocation& call) {
  const Autocast policy = call.op().autocast;
  Mode mode = call.mode();
  if (!mode.autocast || policy == Autocast::kNone) return mode;
  const bool is_for_gpus = policy == Autocast::kLowerOnGpu || policy == Autocast::kFloat32OnGpu;
  if (!is_for_gpus || call.input().device != "cpu") mode.autocast.reset();
  return mode;
}

}  // namespace graphopt
