// One run of the built-in pipeline, and what it has to say for itself.
#pragma once

#include <string>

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

std::string Summarize(const Job& job);
std::string WriteStatistics(const Job& job);

// The node that a remark is about, by a name that the input knows.
Label SubjectOf(const Remark& remark, const Module& module);
// One JSON object a line.
std::string WriteRemarks(const Job& job, const Module& module);

}  // namespace graphopt
