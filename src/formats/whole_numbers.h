// Some writers of JSON spell every number as a float, and PyTorch refuses `dim=1.0`.
#pragma once

#include "analysis/typer.h"

namespace graphopt {

// `syntax`, which binds to `call`, with an integer for each whole float where the op takes no
// other.
const Syntax* WithIntegers(const Syntax* syntax, const Call* call, const Types& operands,
                           Typer& typer, Pool& pool);

}  // namespace graphopt
