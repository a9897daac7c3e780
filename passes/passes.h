#pragma once

#include "pipeline/pipeline.h"

namespace graphopt {

// The built-in passes and pipelines. Immutable, so threads may share it.
const Registry& BuiltInPasses();

}  // namespace graphopt
