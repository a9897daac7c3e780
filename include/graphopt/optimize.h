#pragma once

#include <absl/status/statusor.h>

#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "graphopt/program.h"

namespace graphopt {

// Keys and values as the command line's `--set` takes them, applied in order.
using Options = std::vector<std::pair<std::string, std::string>>;

struct Report {
  // A rewrite that was applied, or declined.
  struct Remark {
    std::string pass;
    bool applied = false;
    std::string code;  // The rule that applied, or why none did.
    std::string message;
    std::string node;  // Its name in the input, or for a new node that of its first source.
    SourceLine location;
  };

  std::vector<Remark> remarks;
  std::vector<std::string> warnings;
  std::string summary;  // For people.
};

// Optimizes the program in place. A run that fails, or is Cancelled through `stop`, changes
// nothing.
GRAPHOPT_EXPORT absl::StatusOr<Report> RunPasses(Program& program, const Options& options = {},
                                                 const std::stop_token& stop = {});

// The same, for a caller that wants only the summary.
GRAPHOPT_EXPORT absl::StatusOr<std::string> Optimize(Program& program, const Options& options = {});

}  // namespace graphopt
