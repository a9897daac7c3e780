// One run of the built-in pipeline, and what it has to say for itself.
#pragma once

#include <string>

#include "eval/check.h"
#include "passes/passes.h"

namespace graphopt {

struct Measures {
  Cost cost;
  double saved_bytes = 0;
};

struct Job {
  Measures before, after;
  bool has_backward = false;
  PipelineResult pipeline;
};

Job RunJob(Module& module, const Settings& settings, const PassObserver& observer = {});

// Where only `actual` is a training program, `expected` is differentiated as it stands.
Comparison CompareAsPrograms(const Module& expected, const Module& actual, Numerics numerics,
                             uint64_t seed);

std::string Summarize(const Job& job);
std::string WriteStatistics(const Job& job);

// One JSON object a line.
std::string WriteRemarks(const Job& job, const Module& module);

}  // namespace graphopt
