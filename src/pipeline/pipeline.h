// The pass manager: which passes run, and running them.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "pipeline/configuration.h"
#include "pipeline/registry.h"

namespace graphopt {

struct PassStatistics {
  const Pass* pass;
  size_t applied = 0, declined = 0;
  double seconds = 0;  // An engine's time is shared evenly among its selections.
};

struct PipelineResult {
  std::shared_ptr<const Target> target;
  double seconds = 0;
  std::vector<PassStatistics> passes;  // In the order in which they first ran.
  std::deque<Remark> remarks;
  std::vector<std::string> warnings;
  Decisions decisions;  // With a tuning table: each that came up, and how it went.
  std::vector<std::string> unmet_requests;  // Those of the warnings that a host must show.
};

// One run of a pass, or of an engine.
struct PassRun {
  std::string_view name;
  const Module& module;
  bool changed;
  double seconds;
  std::ranges::subrange<std::deque<Remark>::const_iterator> remarks;

  // The module in the text form, without its history.
  std::string Print() const;
};

// Its own time does not count as the pipeline's.
class PassObserver {
 public:
  virtual ~PassObserver() = default;
  virtual void BeforePass(std::string_view /*name*/, const Module&) {}
  virtual void AfterPass(const PassRun&) {}
};
using PassObservers = std::vector<PassObserver*>;

// Which the result keeps. Observers see all, and a large graph has a rewrite for each node.
enum class KeptRemarks : uint8_t { kAll, kRefusals };

// Throws Invalid for bad settings, before changing anything.
PipelineResult RunPipeline(Module& module, const OpTable& ops, const Registry& registry,
                           const Settings& settings, const PassObservers& observers = {},
                           std::stop_token stop = {}, KeptRemarks kept = KeptRemarks::kAll);

}  // namespace graphopt
