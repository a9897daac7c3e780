// Runs programs with the reference evaluator: docs/checking.md.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <string>
#include <vector>

#include "graphopt/optimize.h"

namespace graphopt {

struct Verdict {
  size_t compared = 0;  // Results, written inputs and gradients.
  std::vector<std::string> differences;
  std::vector<std::string> unchecked;  // What could not be evaluated, and why.
};

enum class Unchecked : uint8_t { kFails, kAllowed };

// What `graphopt opt --check` does: allows for what the passes that made `actual` have declared.
// A check that finds no difference but is incomplete is a FailedPrecondition, unless it is allowed.
GRAPHOPT_EXPORT absl::StatusOr<Verdict> Check(const Program& expected, const Program& actual,
                                              uint64_t seed = 0,
                                              Unchecked policy = Unchecked::kFails);

// One run of passes under test, for graphopt/testing.h or a test framework of your own.
struct RewriteTrial {
  Program result;
  Report report;
  Verdict verdict;
  // Nodes whose provenance is lost, and whatever changes the result: saving, printing or a second
  // run.
  std::vector<std::string> flaws;
};
GRAPHOPT_EXPORT absl::StatusOr<RewriteTrial> TryRewrite(std::string_view graph,
                                                        const Options& options,
                                                        const Context& context = {});

// Text that two graphs share if they differ only in names and spellings.
GRAPHOPT_EXPORT absl::StatusOr<std::string> CanonicalText(std::string_view graph,
                                                          const Context& context = {});

}  // namespace graphopt
