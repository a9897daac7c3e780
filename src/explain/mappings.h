#pragma once

#include <string>

#include "explain/optimization_record.h"

namespace graphopt {

// Which input nodes became which of the output's, and the reverse, as the JSON that Inductor logs
// and tlparse reads.
std::string WriteNodeMappings(const OptimizationRecord& record);

}  // namespace graphopt
