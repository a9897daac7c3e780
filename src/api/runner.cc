#include "graphopt/runner.h"

#include "api/boundary.h"
#include "api/host_tensors.h"
#include "api/running.h"

namespace graphopt {

struct Runner::Compiled {
  ModuleRunner runner;
};

absl::StatusOr<Runner> Runner::Create(const Program& program, const HostTensors& weights,
                                      const Options& options) {
  return Guarded<absl::StatusOr<Runner>>([&] {
    const Module& module = ProgramAccess::Unwrap(program);
    const Catalog& catalog = ProgramAccess::CatalogOf(program);
    Assignments assignments = RunningDefaults();
    std::ranges::copy(options, std::back_inserter(assignments));
    const std::span<const tiles::Kernels> kernels = tiles::SupportedKernels();
    Runner runner;
    runner.compiled_.reset(new Compiled{PrepareToRun(
        module, catalog, Configure(catalog.registry, assignments),
        BindWeights(module, FromHost(weights)), kernels.empty() ? nullptr : kernels.data())});
    return runner;
  });
}

absl::StatusOr<Outputs> Runner::Run(const HostTensors& inputs, const ThreadPool& pool,
                                    uint64_t seed) const {
  return Guarded<absl::StatusOr<Outputs>>([&] {
    const ModuleRunner& runner = compiled_->runner;
    const RunResults run = runner.Run(BindInputs(runner.module(), FromHost(inputs)), seed, pool);
    return Outputs{ToHost(run.results), ToHost(run.gradients), ToHost(run.written)};
  });
}

}  // namespace graphopt
