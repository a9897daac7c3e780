// A job that also folds constants, and so has new weights to show for it.
#pragma once

#include "api/job.h"
#include "formats/stored_tensor.h"

namespace graphopt {

// The options that differ when constants are folded, unless the user says otherwise.
Assignments FoldingDefaults();

class Folding {
 public:
  // `weights` are bound.
  Folding(const Catalog& catalog, StoredTensors weights);
  Folding(const Folding&) = delete;
  Folding& operator=(const Folding&) = delete;

  // Unless it is to be trained, the module becomes one for inference. The job points into this.
  Job Run(Module& module, Settings settings, PassObservers observers = {},
          std::stop_token stop = {});

  // These take the module that `Run` has made. The first is what its file of weights holds. The
  // second computes the new weights at once, and has the old module's too, all bound.
  TensorStreams FileFor(const Module& module);
  const StoredTensors& BindAll(const Module& module);

 private:
  Catalog catalog_;
  StoredTensors weights_;
  TensorStreams folded_;
};

}  // namespace graphopt
