#include "pipeline/pipeline.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <chrono>

#include "formats/names.h"
#include "formats/text.h"

namespace graphopt {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// One run of a pass or an engine, or else a list of steps to repeat.
struct Step {
  std::vector<const Pass*> passes;
  std::vector<Step> repeated;
  std::string_view name;
  bool was_named = false;  // By the user, who should hear if it cannot run.
};

class Planner {
 public:
  Planner(const Registry& registry, const Settings& settings)
      : registry_(registry), settings_(settings) {}

  std::vector<Step> Plan() {
    std::vector<Step> steps;
    for (const std::string& name : settings_.GetList("passes")) Add(name, true, steps);
    for (const Pass& pass : registry_.passes) {
      if (!pass.is_opt_in || !settings_.Get<bool>(pass.name) ||
          std::ranges::count(planned_, &pass) > 0)
        continue;
      // It goes last, but before any pass that needs the stage that it produces.
      const auto needs_it = [&](const Step& step) {
        return !step.passes.empty() && step.passes.front()->stages.front() == pass.produces;
      };
      const auto place = std::ranges::find_if(steps, needs_it) - steps.begin();
      Add(pass.name, true, steps);
      std::rotate(steps.begin() + place, steps.end() - 1, steps.end());
    }
    const auto first_in_need = std::ranges::find_if(planned_, &Pass::needs_normal_form);
    if (first_in_need != planned_.end() &&
        std::ranges::count(planned_.begin(), first_in_need, Pass::Kind::kNormalizing,
                           &Pass::kind) == 0) {
      std::vector<Step> first;
      AddPass(*std::ranges::find(registry_.passes, Pass::Kind::kNormalizing, &Pass::kind), false,
              first);
      steps.insert(steps.begin(), first.begin(), first.end());
    }
    return steps;
  }

 private:
  void Add(const std::string& name, bool was_named, std::vector<Step>& steps,
           bool is_rerun = false) {
    if (const Pass* pass = registry_.FindPass(name)) {
      if (!is_rerun || (!pass->runs_once && !pass->is_users)) AddPass(*pass, was_named, steps);
      return;
    }
    const auto pipeline = std::ranges::find(registry_.pipelines, name, &Pipeline::name);
    std::vector<Step>& into =
        pipeline->repeats ? steps.emplace_back(Step{.name = pipeline->name}).repeated : steps;
    for (const std::string& step : pipeline->steps)
      Add(step, false, into, is_rerun || pipeline->is_rerun);
  }

  void AddPass(const Pass& pass, bool was_named, std::vector<Step>& steps) {
    const bool was_set = settings_.WasSet(pass.name);
    if (!settings_.Get<bool>(pass.name) && (was_set || !was_named)) return;
    if (pass.runs_once && std::ranges::count(planned_, &pass) > 0) return;
    planned_.push_back(&pass);
    const bool shares_run =
        !pass.engine.empty() && !steps.empty() && steps.back().name == pass.engine;
    if (!shares_run) steps.push_back({.name = pass.engine.empty() ? pass.name : pass.engine});
    steps.back().passes.push_back(&pass);
    steps.back().was_named |= was_named || (was_set && pass.is_opt_in);
  }

  const Registry& registry_;
  const Settings& settings_;
  std::vector<const Pass*> planned_;
};

class Runner {
 public:
  Runner(PassContext& context, const PassObservers& observers, KeptRemarks kept,
         PipelineResult& result)
      : context_(context),
        module_(context.module()),
        observers_(observers),
        kept_(kept),
        result_(result) {
    until_ = Stage(ParseChoice("stage", context.settings().Get<std::string>("until"), kStageNames));
    if (until_ < module_.stage) Fail("the graph is already past the stage pre_grad");
    if (until_ == Stage::kPreGrad && context.settings().Get<bool>("training")) {
      Fail("a training program is post_grad, so 'training' cannot stop in the stage pre_grad");
    }
  }

  void Instantiate(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      Instantiate(step.repeated);
      for (const Pass* pass : step.passes) {
        if (pass->instantiate && InstanceOf(pass) == nullptr)
          instances_.emplace_back(pass,
                                  pass->instantiate(context_.typer().ops(), context_.settings()));
      }
    }
  }

  void Finish() {
    for (const auto& [pass, instance] : instances_) {
      const auto earlier = std::ssize(context_.remarks());
      context_.SetRunning({pass});
      instance->Finish(context_);
      Publish({pass->name, module_, false, 0}, earlier);
    }
  }

  void Run(const std::vector<Step>& steps) {
    for (const Step& step : steps) step.passes.empty() ? Repeat(step) : RunOnce(step);
  }

  template <class Fault>
  void VerifyAfter(std::string_view name) {
    try {
      Verify(module_, context_.typer());
    } catch (const Error& error) {
      throw Fault(fmt::format("{} broke the graph: {}", name, error.what()));
    }
  }

 private:
  PassInstance* InstanceOf(const Pass* pass) const {
    const auto found = std::ranges::find(instances_, pass, &Instance::first);
    return found != instances_.end() ? found->second.get() : nullptr;
  }

  PassStatistics& StatisticsOf(const Pass* pass) {
    const auto found = std::ranges::find(result_.passes, pass, &PassStatistics::pass);
    return found != result_.passes.end() ? *found
                                         : result_.passes.emplace_back(PassStatistics{pass});
  }

  // The run's remarks are all but the `earlier` ones.
  void Publish(PassRun run, ptrdiff_t earlier) {
    std::deque<Remark>& remarks = context_.remarks();
    const auto first = remarks.begin() + earlier;
    run.remarks = {first, remarks.end()};
    for (PassObserver* observer : observers_) observer->AfterPass(run);
    for (const Remark& remark : run.remarks) {
      PassStatistics& statistics = StatisticsOf(remark.pass);
      ++(remark.applied ? statistics.applied : statistics.declined);
    }
    if (kept_ == KeptRemarks::kRefusals)
      remarks.erase(std::remove_if(first, remarks.end(), std::mem_fn(&Remark::applied)),
                    remarks.end());
  }

  void Repeat(const Step& step) {
    const int64_t budget = context_.settings().Get<int64_t>("max_rounds");
    for (int64_t round = 0; round < budget; ++round) {
      const uint64_t before = changes_;
      Run(step.repeated);
      if (changes_ == before) return;
    }
    context_.Warn(fmt::format("{} stopped after {} rounds without settling; max_rounds allows more",
                              step.name, budget));
  }

  void RunOnce(const Step& step) {
    const Pass& pass = *step.passes.front();
    if (pass.produces > until_ || (context_.is_spent() && !pass.runs_when_spent)) return;
    if (std::ranges::count(pass.stages, module_.stage) == 0) {
      if (step.was_named) {
        context_.Warn(fmt::format("{} did not run: it does not take {} graphs", pass.name,
                                  kStageNames[static_cast<size_t>(module_.stage)]));
      }
      return;
    }
    // A pass that found nothing to do will find nothing until another has changed something.
    if (const auto idle = idle_at_.find(step.passes);
        idle != idle_at_.end() && idle->second == changes_)
      return;

    context_.ThrowIfCancelled();
    for (PassObserver* observer : observers_) observer->BeforePass(step.name, module_);
    const auto earlier = std::ssize(context_.remarks());
    const Clock::time_point start = Clock::now();
    context_.SetRunning(step.passes);
    pass.instantiate ? InstanceOf(&pass)->Run(context_) : pass.run(context_);
    const bool changed = Settle(pass);
    const double seconds = SecondsSince(start);
    result_.seconds += seconds;
    for (const Pass* each : step.passes) {
      StatisticsOf(each).seconds += seconds / static_cast<double>(step.passes.size());
    }
    Publish({step.name, module_, changed, seconds}, earlier);
    if (!changed) {
      idle_at_[step.passes] = changes_;
      return;
    }
    ++changes_;
    if (!pass.plugin.empty()) return VerifyAfter<PluginFault>(pass.Describe());
    if (context_.settings().Get<bool>("verify_each")) VerifyAfter<std::logic_error>(step.name);
  }

  bool Settle(const Pass& pass) {
    bool changed = pass.produces > module_.stage;
    if (changed) module_.stage = *pass.produces;
    for (Unit& unit : context_.units()) {
      if (std::exchange(unit.edits, 0) == 0) continue;
      unit.facts.Clear();
      changed = true;
    }
    return changed;
  }

  PassContext& context_;
  Module& module_;
  const PassObservers& observers_;
  KeptRemarks kept_;
  PipelineResult& result_;
  using Instance = std::pair<const Pass*, std::unique_ptr<PassInstance>>;
  std::vector<Instance> instances_;
  Stage until_;
  uint64_t changes_ = 0;
  absl::flat_hash_map<std::vector<const Pass*>, uint64_t> idle_at_;
};

// The refusal that forgoes the most bytes.
std::string WhyIdle(const PipelineResult& result, const Pass* pass) {
  const Remark* chief = nullptr;
  for (const Remark& remark : result.remarks) {
    if (remark.pass == pass && (chief == nullptr || remark.gain.bytes > chief->gain.bytes))
      chief = &remark;
  }
  if (chief == nullptr) return "it has none of the ops and dtypes that it takes";
  return fmt::format("{} [{}]", chief->message, chief->code);
}

}  // namespace

std::string PassRun::Print() const {
  Module named = module;  // Naming the module itself would change the final names.
  NameNewNodes(named);
  return PrintText(named, History::kOmit);
}

PipelineResult RunPipeline(Module& module, const OpTable& ops, const Registry& registry,
                           const Settings& settings, const PassObservers& observers,
                           std::stop_token stop, KeptRemarks kept) {
  const std::vector<Step> steps = Planner(registry, settings).Plan();
  PassContext context(module, ops, registry, settings, std::move(stop));
  PipelineResult result{.target = settings.TargetFor(module)};
  Runner runner(context, observers, kept, result);
  runner.Instantiate(steps);
  module.keeps_history &= settings.Get<bool>("provenance");
  runner.Run(steps);
  runner.Finish();

  const Clock::time_point start = Clock::now();
  NameNewNodes(module);
  runner.VerifyAfter<std::logic_error>("the pipeline");
  result.decisions = context.policies().decisions();
  if (context.policies().was_of_no_use()) {
    context.WarnOfUnmetRequest(fmt::format(
        "the tuning table lists none of this graph's decisions, such as \"{}\"; it may have been "
        "tuned for other shapes, another grad mode or another backend",
        result.decisions.begin()->first));
  }
  result.remarks = std::move(context.remarks());
  for (const PassStatistics& each : result.passes) {
    if (each.pass->numerics != Numerics::kLossy || each.applied > 0 || context.is_spent()) continue;
    context.WarnOfUnmetRequest(fmt::format("{} changed nothing in this graph: {}", each.pass->name,
                                           WhyIdle(result, each.pass)));
  }
  result.warnings = std::move(context.warnings());
  result.unmet_requests = std::move(context.unmet_requests());
  result.seconds += SecondsSince(start);
  return result;
}

}  // namespace graphopt
