#pragma once

#include "formats/stored_tensor.h"
#include "rewrite/pass.h"

namespace graphopt {

// It needs data, so it is in no registry until a caller has some. `weights` are bound. `folded`
// gets the new weights by their keys, each of which is computed when it is written.
Pass MakeFoldConstants(const StoredTensors& weights, TensorStreams& folded);

}  // namespace graphopt
