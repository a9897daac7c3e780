// Traces a module's graph onto a tape, as eager PyTorch would run it, but without writing in place.
//
// A write makes a new value for its whole storage, and views of that storage are made again when
// they are next read. An input that was written gets its last value from a `copy_` at the end.
#pragma once

#include <vector>

#include "passes/autodiff/tape.h"

namespace graphopt {

struct TracedResult {
  Arg returned;          // A value of the tape, or a constant.
  ValueId with_history;  // Equal to it, and where its gradient enters. None if it takes none.
};

// Throws Invalid, naming a node that cannot be differentiated.
std::vector<TracedResult> TraceFunctionally(PassContext& context, Tape& tape);

}  // namespace graphopt
