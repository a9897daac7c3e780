// The pass manager: which passes exist, which run, and running them.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "pass/pass.h"

namespace graphopt {

struct Pipeline {
  std::string name;
  std::string summary;
  std::vector<std::string> steps;  // Passes, or pipelines added earlier.
  bool repeats = false;            // Until nothing changes, or `max_rounds` is spent.
};

struct Registry {
  std::deque<Pass> passes;
  std::deque<Pipeline> pipelines;
};

const std::vector<Option>& GlobalOptions();

// Applies `KEY=VALUE` assignments in order. Setting one of a pass's options switches it on.
using Assignments = std::vector<std::pair<std::string, std::string>>;
Settings Configure(const Registry& registry, const Assignments& assignments);

struct PassStatistics {
  const Pass* pass;
  size_t applied = 0, declined = 0;
  double seconds = 0;  // An engine's time is shared evenly among its selections.
};

struct PipelineResult {
  const Target* target;
  double seconds = 0;
  double first_saved_bytes = 0;        // When the module first had a backward.
  std::vector<PassStatistics> passes;  // In the order in which they first ran.
  std::deque<Remark> remarks;
  std::vector<std::string> warnings;
};

// Called after each pass that changed the module.
using PassObserver = std::function<void(std::string_view pass, const Module&)>;

// Throws Invalid for bad settings, before changing anything.
PipelineResult RunPipeline(Module& module, const OpTable& ops, const Registry& registry,
                           const Settings& settings, const PassObserver& observer = {});

}  // namespace graphopt
