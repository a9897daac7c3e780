#include "api/job.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "analysis/inference.h"
#include "analysis/liveness.h"
#include "api/logs.h"
#include "explain/narrate.h"
#include "passes/budget/measure.h"
#include "passes/lower/legalize.h"
#include "passes/pack/pack_weights.h"
#include "passes/passes.h"
#include "runtime/region_op.h"

namespace graphopt {
namespace {

constexpr std::string_view kDifferentiate = "differentiate";

class Recorder final : public PassObserver {
 public:
  Recorder(const Module& module, const Settings& settings, Job& job)
      : target_(*settings.TargetFor(module)),
        dumps_(settings.Get<bool>("dump_passes")),
        limit_(settings.Get<int64_t>("rewrite_limit")),
        job_(job) {
    OpenPhase(module);
  }

  void BeforePass(std::string_view name, const Module& module) override {
    if (name == kDifferentiate && !job_.has_backward) ClosePhase(module);
  }
  void AfterPass(const PassRun& run) override {
    if (run.module.backward && !job_.has_backward) {
      OpenPhase(run.module);
      job_.differentiated = ProfileMemory(run.module);
    }
    if (dumps_ && run.changed) job_.dumps.emplace_back(run.name, run.Print());
    for (const Remark& remark : run.remarks) {
      if (remark.applied && ++job_.rewrites == limit_) {
        job_.reached_limit =
            "the last rewrite within rewrite_limit: " + DescribeRemark(run.module, remark);
      }
    }
  }
  void ClosePhase(const Module& module) { job_.phases.back().after = Measure(module); }

 private:
  Measures Measure(const Module& module) const {
    return {EagerBackend(target_).PriceAll(module), SavedBytes(module)};
  }

  void OpenPhase(const Module& module) {
    job_.has_backward = module.backward.has_value();
    const std::string graph =
        module.stage == Stage::kPreGrad ? "graph as written" : "post-grad graph";
    job_.phases.push_back({module.backward ? "forward and backward" : graph, Measure(module)});
  }

  const Target& target_;
  bool dumps_;
  int64_t limit_;
  Job& job_;
};

// Saved bytes count from when there first was a backward.
Measures Before(const Job& job) {
  return {job.phases.front().before.cost, job.phases.back().before.saved_bytes};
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

class PeakRecorder final : public PassObserver {
 public:
  PeakRecorder(const Catalog& catalog, const Settings& settings, Job& job)
      : catalog_(catalog), settings_(settings), job_(job) {}

  void BeforePass(std::string_view name, const Module& module) override {
    if (name != kPlanMemory || !module.backward || !HasMemoryBudget(settings_)) return;
    job_.planned = {MemoryBudget::Parse(settings_.Get<std::string>("memory_budget")),
                    UnplannedPeak(module, *catalog_.ops, catalog_.registry, settings_)};
  }
  void AfterPass(const PassRun& run) override {
    if (run.name == kPlanMemory && job_.planned)
      job_.planned->peak_after =
          PresentPeak(run.module, *catalog_.ops, catalog_.registry, settings_);
  }

 private:
  const Catalog& catalog_;
  const Settings& settings_;
  Job& job_;
};

Job Record(Module& module, const Catalog& catalog, const Settings& settings,
           PassObservers observers, std::stop_token stop, KeptRemarks kept) {
  Job job;
  Recorder recorder(module, settings, job);
  PeakRecorder peaks(catalog, settings, job);
  observers.insert(observers.end(), {&recorder, &peaks});
  job.pipeline = RunPipeline(module, *catalog.ops, catalog.registry, settings, observers,
                             std::move(stop), kept);
  recorder.ClosePhase(module);
  if (job.reached_limit) job.pipeline.warnings.push_back(*job.reached_limit);
  return job;
}

}  // namespace

const Catalog& BuiltInCatalog() {
  static const auto* const kCatalog = [] {
    const std::shared_ptr<OpTable> ops =
        OpTable::Extending({std::shared_ptr<void>(), &OpTable::BuiltIn()});
    tiles::AddRegionOp(*ops);
    ops->IndexSpellings();
    return new Catalog{ops, BuiltInPasses()};
  }();
  return *kCatalog;
}

Job RunJob(Module& module, const Catalog& catalog, const Settings& settings,
           PassObservers observers, std::stop_token stop, KeptRemarks kept) {
  const OpSet taken(settings);
  if (taken.empty())
    return Record(module, catalog, settings, std::move(observers), std::move(stop), kept);
  Settings spelled = settings;
  spelled.Set(kLegalizeOption, taken.spelled());  // Its file may be a pipe, which reads only once.
  const bool is_for_inference = !settings.Get<bool>(kDifferentiate);
  if (is_for_inference) FreezeForInference(module, *catalog.ops);
  Job job = Record(module, catalog, spelled, std::move(observers), std::move(stop), kept);
  FreezeForInference(module, *catalog.ops);  // New calls too.
  // A search for a culprit stops halfway on purpose.
  if (job.rewrites == settings.Get<int64_t>("rewrite_limit")) return job;
  if (std::optional<std::string> warning = RequireLegal(module, taken, job.pipeline.remarks))
    job.pipeline.warnings.push_back(*std::move(warning));
  return job;
}

Comparison CompareAsPrograms(const Catalog& catalog, const Module& expected, const Module& actual,
                             Numerics numerics, uint64_t seed, const GivenData& given) {
  Module reference = expected;
  if (IsForInference(actual)) FreezeForInference(reference, *catalog.ops);
  std::vector<std::string_view> passes;
  if (DeclarePacks(reference, actual)) passes.push_back(kPackWeights);
  const bool differentiates = actual.backward && !expected.backward;
  if (differentiates) passes.push_back(kDifferentiate);
  if (!passes.empty()) {
    RunJob(reference, catalog,
           Configure(catalog.registry, {{"passes", fmt::to_string(fmt::join(passes, ","))}}));
  }
  return Compare(*catalog.ops, reference, actual, numerics, seed,
                 differentiates ? GradientLayouts::kFree : GradientLayouts::kCompared, given);
}

std::string Summarize(const Job& job) {
  const Measures before = Before(job), after = job.phases.back().after;
  std::string text =
      fmt::format("calls: {} -> {}, in {:.1f} ms for target {}\n", before.cost.calls,
                  after.cost.calls, job.pipeline.seconds * 1e3, job.pipeline.target->name);
  for (const PassStatistics& each : job.pipeline.passes) {
    if (each.applied + each.declined == 0) continue;
    text += fmt::format("  {:<28} {:>6} applied", each.pass->name, each.applied);
    if (each.declined > 0) text += fmt::format("; declined {}", ReasonsOf(job, each.pass));
    text += '\n';
  }
  if (job.has_backward) {
    text += fmt::format("saved for the backward: {} -> {}", InUnits(before.saved_bytes),
                        InUnits(after.saved_bytes));
    if (after.saved_bytes > 0)
      text += fmt::format(" ({:.2f}x)", before.saved_bytes / after.saved_bytes);
    text += '\n';
  }
  if (job.planned) {
    text += fmt::format("planned peak of the step: {} -> {}\n",
                        SpellBytes(job.planned->peak_before), SpellBytes(job.planned->peak_after));
  }
  for (const std::string& warning : job.pipeline.warnings)
    text += fmt::format("warning: {}\n", warning);
  return text;
}

std::string WriteStatistics(const Job& job) {
  nlohmann::ordered_json json = {{"version", 1},
                                 {"target", job.pipeline.target->name},
                                 {"pass_seconds", job.pipeline.seconds}};
  for (const auto& [when, measures] :
       {std::pair("before", Before(job)), {"after", job.phases.back().after}}) {
    json[fmt::format("calls_{}", when)] = measures.cost.calls;
    json[fmt::format("saved_bytes_{}", when)] = measures.saved_bytes;
    json[fmt::format("estimate_{}", when)] = {{"bytes", measures.cost.bytes},
                                              {"flops", measures.cost.flops},
                                              {"seconds", measures.cost.seconds}};
  }
  if (job.planned) {
    const auto [kind, amount] = job.planned->budget;
    if (kind == MemoryBudget::Kind::kBytes) json["budget_bytes"] = amount;
    if (kind == MemoryBudget::Kind::kFraction) json["budget_fraction"] = amount;
    json["peak_bytes_before"] = job.planned->peak_before;
    json["peak_bytes_after"] = job.planned->peak_after;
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

}  // namespace graphopt
