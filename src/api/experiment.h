// Optimizes a program and asks whether the result is wrong, as `bisect` and `reduce` do many times.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "api/job.h"

namespace graphopt {

// Says what is wrong with `after`, if anything.
using Oracle = std::function<std::optional<std::string>(const Module& before, const Module& after)>;

struct Experiment {
  struct Result {
    std::optional<std::string> failure;
    bool has_raised = false;  // A fault of ours or of a plugin ended the run.
    size_t rewrites = 0;      // Of the passes that came to their end.
    std::string last_rewrite;
  };

  // Throws Error for bad input, which is no failure.
  Result Run(const Module& module, std::optional<size_t> rewrite_limit = {}) const;

  const Catalog& catalog;
  const Settings& settings;
  Oracle oracle;
};

struct Culprit {
  size_t number;        // From 1. At 0 the check fails before any rewrite.
  std::string rewrite;  // Empty if it raised before its pass could report it.
  std::string failure;
};

// The rewrite before which the experiment passes and after which it fails, if it fails at the end.
std::optional<Culprit> Bisect(const Experiment& experiment, const Module& module);

// A graph that fails in the same way, from which no single node or result can be taken.
// Throws Invalid unless `module` fails.
Module Reduce(const Experiment& experiment, const Module& module);

}  // namespace graphopt
