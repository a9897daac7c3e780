#pragma once

#include "rewrite/pass.h"

namespace graphopt {

// Inductor makes `mm + x` one addmm, which stands where the sum does. Where that would hold more
// memory than the plan has counted, this spells the sum in a way that Inductor leaves alone.
void KeepMatmulsEarly(PassContext& context);

}  // namespace graphopt
