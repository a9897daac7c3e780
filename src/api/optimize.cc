#include "graphopt/optimize.h"

#include "api/boundary.h"
#include "api/job.h"

namespace graphopt {

Report ToReport(const Job& job, const Module& module) {
  Report report{.warnings = job.pipeline.warnings, .summary = Summarize(job)};
  for (const Remark& remark : job.pipeline.remarks) {
    const Label node = module.InInput(remark.node);
    report.remarks.push_back({remark.pass->name, remark.applied, std::string(remark.code),
                              remark.message, std::string(node.name),
                              ToSourceLine(module, node.location)});
  }
  return report;
}

absl::StatusOr<Report> RunPasses(Program& program, const Options& options,
                                 const std::stop_token& stop) {
  return Guarded<absl::StatusOr<Report>>([&] {
    // Works on a copy, so that even an internal error leaves the program as it was.
    Module module = ProgramAccess::Unwrap(program);
    const Catalog& catalog = ProgramAccess::CatalogOf(program);
    Report report =
        ToReport(RunJob(module, catalog, Configure(catalog.registry, options), {}, stop), module);
    ProgramAccess::Unwrap(program) = std::move(module);
    return report;
  });
}

absl::StatusOr<std::string> Optimize(Program& program, const Options& options) {
  absl::StatusOr<Report> report = RunPasses(program, options);
  if (!report.ok()) return report.status();
  return std::move(report->summary);
}

}  // namespace graphopt
