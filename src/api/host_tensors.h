// Between a host's tensors and the library's. Neither way copies data that are aligned.
#pragma once

#include "formats/stored_tensor.h"
#include "graphopt/tensors.h"

namespace graphopt {

// Throws Invalid, naming a tensor that is malformed.
StoredTensors FromHost(const HostTensors& tensors);
HostTensors ToHost(const StoredTensors& tensors);

}  // namespace graphopt
