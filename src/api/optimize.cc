#include "graphopt/optimize.h"

#include "api/boundary.h"
#include "api/job.h"
#include "api/logs.h"

namespace graphopt {

absl::StatusOr<std::string> Optimize(Program& program, const Options& options) {
  return Guarded<absl::StatusOr<std::string>>([&] {
    // Works on a copy, so that even a fault of ours leaves the program as it was.
    Module module = ProgramAccess::Unwrap(program);
    Logs logs;
    std::string summary = Summarize(RunJob(module, Configure(BuiltInPasses(), options), {&logs}));
    ProgramAccess::Unwrap(program) = std::move(module);
    return summary;
  });
}

}  // namespace graphopt
