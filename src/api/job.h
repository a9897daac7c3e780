// One run of the built-in pipeline, and what it has to say for itself.
#pragma once

#include <string>

#include "eval/check.h"
#include "explain/dossier.h"
#include "passes/passes.h"

namespace graphopt {

struct Job {
  std::vector<Phase> phases;  // One, or two if it differentiated.
  bool has_backward = false;
  PipelineResult pipeline;
  std::vector<std::pair<std::string, std::string>>
      dumps;  // For `dump_passes`: a pass, and its graph.
};

Job RunJob(Module& module, const Settings& settings, PassObservers observers = {});

// Where only `actual` is a training program, `expected` is differentiated as it stands.
Comparison CompareAsPrograms(const Module& expected, const Module& actual, Numerics numerics,
                             uint64_t seed);

std::string Summarize(const Job& job);
std::string WriteStatistics(const Job& job);

}  // namespace graphopt
