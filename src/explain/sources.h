// The user's source lines, for showing beside the graphs.
#pragma once

#include <map>
#include <string>

#include "ir/module.h"

namespace graphopt {

using SourceLines = std::map<std::string, std::map<int64_t, std::string>>;  // By file, then number.

// The recorded lines, with those around them if the file is Python and still agrees with the
// record. A graph may come from a stranger, so no other file is read.
SourceLines GatherSources(absl::Span<const Location> locations);

}  // namespace graphopt
