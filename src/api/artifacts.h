// The files that explain an optimization: docs/provenance.md.
#pragma once

#include "api/job.h"
#include "explain/folder.h"

namespace graphopt {

class Artifacts {
 public:
  // `before` is the copy of `after` that was made before the job ran. Under `torch.compile` a
  // second job follows autograd, and `traces` say where the nodes of its input come from.
  void Add(const Module& before, const Module& after, const Job& job,
           absl::Span<const Trace> traces = {});

  Files Write() const;

 private:
  OptimizationRecord record_;
  Files graphs_;
  size_t dumps_ = 0;
};

// Throws Invalid unless the settings fit with writing artifacts, or with writing none.
void CheckForArtifacts(const Settings& settings, bool writes_artifacts);

}  // namespace graphopt
