#pragma once

#include "rewrite/pass.h"

namespace graphopt {

inline constexpr std::string_view kPackWeights = "pack_weights";

// Gives `module` the packs of `packed` that it lacks, for the pass to fill. Returns whether it did.
bool DeclarePacks(Module& module, const Module& packed);

}  // namespace graphopt
