// What `graphopt run` and the public Runner share.
#pragma once

#include "eval/runner.h"
#include "plugin/catalog.h"

namespace graphopt {

// The options that differ when our own runtime runs the graph, unless the user says otherwise.
Assignments RunningDefaults();

// Runs the passes on the module, which unless it is trained becomes one for inference. `weights`
// are bound.
ModuleRunner PrepareToRun(Module module, const Catalog& catalog, Settings settings,
                          StoredTensors weights, const tiles::Kernels* kernels);

}  // namespace graphopt
