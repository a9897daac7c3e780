#include "api/running.h"

#include "analysis/inference.h"
#include "api/job.h"

namespace graphopt {

Assignments RunningDefaults() {
  // Whatever is in no region runs on the evaluator, beside which each region pays.
  return {{"passes", "normalize,remove_writes,cleanup,fuse_tiles"}, {"profit", "always"}};
}

ModuleRunner PrepareToRun(Module module, const Catalog& catalog, Settings settings,
                          StoredTensors weights, const tiles::Kernels* kernels) {
  const bool trains = module.backward || settings.Get<bool>("differentiate");
  if (trains || kernels == nullptr) settings.Set("fuse_tiles", "false");
  if (!trains) {
    FreezeForInference(module, *catalog.ops);
    module.stage = Stage::kPreGrad;  // Regions form in that stage, which admits every op.
  }
  module.keeps_history = false;
  RunJob(module, catalog, settings);
  BindPacks(module.graph, weights);
  return {catalog.ops, std::move(module), weights, kernels};
}

}  // namespace graphopt
