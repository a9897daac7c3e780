#pragma once

#include <absl/status/statusor.h>

#include <string>
#include <utility>
#include <vector>

#include "graphopt/program.h"

namespace graphopt {

// Keys and values as the command line's `--set` takes them, applied in order.
using Options = std::vector<std::pair<std::string, std::string>>;

// Optimizes the program in place, and returns a summary for people. Bad options change nothing.
absl::StatusOr<std::string> Optimize(Program& program, const Options& options = {});

}  // namespace graphopt
