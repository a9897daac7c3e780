#include "api/artifacts.h"

#include <algorithm>

#include "explain/mappings.h"
#include "explain/record_files.h"
#include "formats/json.h"
#include "formats/text.h"

namespace graphopt {
namespace {

std::vector<Decision> DecisionsOf(const Job& job, const Module& module) {
  std::vector<Decision> decisions;
  for (const Remark& remark : job.pipeline.remarks) {
    std::vector<OriginId> origins = {remark.node.origin};
    std::ranges::copy(remark.others, std::back_inserter(origins));
    decisions.push_back({remark.pass->name, remark.applied, std::string(remark.code),
                         std::string(module.InInput(remark.node).name), remark.message,
                         remark.node.location, std::move(origins), remark.gain});
  }
  return decisions;
}

}  // namespace

void Artifacts::Add(const Module& before, const Module& after, const Job& job,
                    absl::Span<const Trace> traces) {
  // These are the names that Inductor logs under, and that tlparse looks for.
  const auto add_graph = [&](const std::string& name, const Module& module) {
    graphs_[name + ".json"] = WriteJson(module);
    graphs_[name + ".txt"] = PrintText(module, History::kOmit);
  };
  if (graphs_.empty()) add_graph("before_pre_grad_graph", before);
  add_graph("inductor_post_grad_graph", after);
  for (const auto& [pass, text] : job.dumps)
    graphs_[fmt::format("passes/{:02}_{}.txt", ++dumps_, pass)] = text;

  record_.AddRun(before, after, DecisionsOf(job, after), traces, EagerBackend(*job.pipeline.target),
                 job.differentiated);
  record_.target = job.pipeline.target->name;
  std::ranges::copy(job.phases, std::back_inserter(record_.phases));
  std::ranges::copy(job.pipeline.warnings, std::back_inserter(record_.warnings));
  for (const PassStatistics& each : job.pipeline.passes) {
    const std::pair pass(each.pass->name, each.pass->summary);
    if (std::ranges::count(record_.passes, pass) == 0) record_.passes.push_back(pass);
  }
}

Files Artifacts::Write() const {
  Files files = graphs_;
  AddRecordFiles(record_, files);
  files["inductor_provenance_tracking_node_mappings.json"] = WriteNodeMappings(record_);
  return files;
}

void CheckForArtifacts(const Settings& settings, bool writes_artifacts) {
  if (writes_artifacts && !settings.Get<bool>("provenance"))
    Fail("artifacts need the option 'provenance', which is off");
  if (!writes_artifacts && settings.Get<bool>("dump_passes"))
    Fail("the option 'dump_passes' needs a folder for artifacts");
}

}  // namespace graphopt
