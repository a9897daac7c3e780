#include "api/job.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "analysis/saved_bytes.h"
#include "io/output.h"

namespace graphopt {
namespace {

Measures Measure(const Module& module, const Target& target) {
  return {EstimateCost(module, target), SavedBytes(module)};
}

std::string InUnits(double bytes) {
  if (bytes < 1 << 10) return fmt::format("{:.0f} B", bytes);
  return bytes < 1 << 20 ? fmt::format("{:.1f} KB", bytes / (1 << 10))
                         : fmt::format("{:.1f} MB", bytes / (1 << 20));
}

std::string ReasonsOf(const Job& job, const Pass* pass) {
  std::map<std::string_view, size_t> counts;
  for (const Remark& remark : job.pipeline.remarks) {
    if (remark.pass == pass && !remark.applied) ++counts[remark.code];
  }
  std::vector<std::string> reasons;
  reasons.reserve(counts.size());
  for (const auto& [code, count] : counts) reasons.push_back(fmt::format("{} {}", count, code));
  return fmt::to_string(fmt::join(reasons, ", "));
}

}  // namespace

Job RunJob(Module& module, const Settings& settings, const PassObserver& observer) {
  const Target& target = FindTarget(settings.Get<std::string>("target"), module);
  Job job{.before = Measure(module, target)};
  job.pipeline = RunPipeline(module, OpTable::BuiltIn(), BuiltInPasses(), settings, observer);
  job.after = Measure(module, target);
  job.has_backward = module.backward.has_value();
  job.before.saved_bytes = job.pipeline.first_saved_bytes;
  return job;
}

Comparison CompareAsPrograms(const Module& expected, const Module& actual, Numerics numerics,
                             uint64_t seed) {
  if (expected.backward || !actual.backward)
    return Compare(OpTable::BuiltIn(), expected, actual, numerics, seed);
  Module pair = expected;
  RunJob(pair, Configure(BuiltInPasses(), {{"passes", std::string(kDifferentiate)}}));
  return Compare(OpTable::BuiltIn(), pair, actual, numerics, seed, GradientLayouts::kFree);
}

std::string Summarize(const Job& job) {
  std::string text =
      fmt::format("calls: {} -> {}, in {:.1f} ms for target {}\n", job.before.cost.calls,
                  job.after.cost.calls, job.pipeline.seconds * 1e3, job.pipeline.target->name);
  for (const PassStatistics& each : job.pipeline.passes) {
    if (each.applied + each.declined == 0) continue;
    text += fmt::format("  {:<28} {:>6} applied", each.pass->name, each.applied);
    if (each.declined > 0) text += fmt::format("; declined {}", ReasonsOf(job, each.pass));
    text += '\n';
  }
  if (job.has_backward) {
    text += fmt::format("saved for the backward: {} -> {}", InUnits(job.before.saved_bytes),
                        InUnits(job.after.saved_bytes));
    if (job.after.saved_bytes > 0)
      text += fmt::format(" ({:.2f}x)", job.before.saved_bytes / job.after.saved_bytes);
    text += '\n';
  }
  for (const std::string& warning : job.pipeline.warnings)
    text += fmt::format("warning: {}\n", warning);
  return text;
}

std::string WriteStatistics(const Job& job) {
  nlohmann::ordered_json json = {{"version", 1},
                                 {"target", job.pipeline.target->name},
                                 {"pass_seconds", job.pipeline.seconds}};
  for (const auto& [when, measures] : {std::pair("before", job.before), {"after", job.after}}) {
    json[fmt::format("calls_{}", when)] = measures.cost.calls;
    json[fmt::format("saved_bytes_{}", when)] = measures.saved_bytes;
    json[fmt::format("estimate_{}", when)] = {{"bytes", measures.cost.bytes},
                                              {"flops", measures.cost.flops},
                                              {"seconds", measures.cost.seconds}};
  }
  nlohmann::ordered_json& passes = json["passes"] = nlohmann::ordered_json::array();
  for (const PassStatistics& each : job.pipeline.passes) {
    passes.push_back({{"name", each.pass->name},
                      {"applied", each.applied},
                      {"declined", each.declined},
                      {"seconds", each.seconds}});
  }
  return json.dump(2) + "\n";
}

std::string WriteRemarks(const Job& job, const Module& module) {
  Output out;
  for (const Remark& remark : job.pipeline.remarks) {
    out << R"({"version": 1, "pass": )" << Quoted{remark.pass->name} << R"(, "applied": )"
        << (remark.applied ? "true" : "false") << R"(, "code": )" << Quoted{remark.code}
        << R"(, "node": )" << Quoted{module.InInput(remark.node).name};
    if (!remark.message.empty()) out << R"(, "message": )" << Quoted{remark.message};
    out << "}\n";
  }
  return std::move(out).Take();
}

}  // namespace graphopt
