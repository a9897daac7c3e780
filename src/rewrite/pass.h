// What a pass declares, and what it is given.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "analysis/facts.h"
#include "analysis/typer.h"
#include "backends/backend.h"
#include "backends/tuning/policy.h"
#include "rewrite/reasons.h"
#include "rewrite/settings.h"

namespace graphopt {

class PassContext;
struct Registry;

// A pass that remembers, from each of its runs in a pipeline to the next.
class PassInstance {
 public:
  virtual ~PassInstance() = default;
  virtual void Run(PassContext& context) = 0;
  // After the pipeline's last pass. It may only add remarks.
  virtual void Finish(PassContext& context) = 0;
};

struct Pass {
  // What the pipeline and the explanations need to know of its job.
  enum class Kind : uint8_t {
    kOther,
    kNormalizing,  // It runs first if another pass `needs_normal_form`, even if it is not listed.
    kLowering,
    kBatching,
    kRemovingNoOps,
    kStoringSavedValues,
  };

  std::string name;
  std::string summary;
  std::vector<Stage> stages = {Stage::kPreGrad, Stage::kPostGrad};
  Numerics numerics = Numerics::kBitExact;
  std::vector<Option> options;
  std::vector<Reason> reasons;  // Besides kSharedReasons.
  // By rule, the sentence that `explain` gives in place of the remark's message.
  std::map<std::string_view, std::string_view> sentences;
  std::function<void(PassContext&)> run;
  // In place of `run`. It is called before any pass runs, and throws Invalid for bad settings.
  std::function<std::unique_ptr<PassInstance>(const OpTable&, const Settings&)> instantiate;
  Kind kind = Kind::kOther;

  bool is_opt_in = false;  // It runs only when asked for, as every lossy pass must.
  std::string enabled_by;  // A global option that asks for it too.
  bool runs_once = false;  // However often the pipelines name it.
  bool is_users = false;   // It may undo what others do, so reruns leave it out.
  bool needs_normal_form = false;
  bool removes_calls = false;    // So a refusal forgoes the time of the call that it is about.
  bool runs_when_spent = false;  // Its caller counts on it, whatever `rewrite_limit` says.
  std::optional<Stage> produces;
  // Neighbours in a pipeline that name the same engine are selections of one run.
  std::string engine;

  // Of a plugin's pass: which plugin, and the pass or pipeline beside which it goes.
  std::string plugin;
  struct Place {
    std::string neighbour;
    bool is_before = false;
    bool operator==(const Place&) const = default;
  } place;

  // For messages.
  std::string Describe() const {
    return plugin.empty() ? name : fmt::format("{}, pass {}", plugin, name);
  }
};

// For a pass that compares sizes with thresholds, through `PassContext::IsAtMost`.
Option UndecidedOption();

// What a rule says of one node. The default says nothing: the rule is not about this node.
struct Outcome {
  bool applied = false;
  std::string_view code;  // The rule that applied, or why none did.
  std::string message;
  Gain gain;                     // What a declined rewrite would have saved.
  std::vector<OriginId> others;  // Further nodes that it is about, such as siblings.
};

// A rewrite that was applied, or declined.
struct Remark : Outcome {
  const Pass* pass;
  Label node;
};

inline Outcome Applied(std::string_view rule, std::string message = {}) {
  return {true, rule, std::move(message)};
}

template <class... Parts>
Outcome Missed(const Reason& reason, fmt::format_string<Parts...> format, Parts&&... parts) {
  return {false, reason.code, fmt::format(format, std::forward<Parts>(parts)...)};
}

// A graph under optimization.
struct Unit {
  Unit(Graph& edited, bool is_subgraph) : graph(edited), facts(edited, is_subgraph) {}

  Graph& graph;
  Facts facts;
  uint64_t edits = 0;
  absl::flat_hash_set<Condition> asserted;  // By the rewriter, for calls that it removed.
  double peak_growth = 0;  // The bytes by which batching has raised its peak of memory so far.
};

// One run of a pipeline over one module.
class PassContext {
 public:
  PassContext(Module& module, const OpTable& ops, const Registry& registry,
              const Settings& settings, std::stop_token stop);

  Module& module() { return module_; }
  Typer& typer() { return typer_; }
  const Settings& settings() const { return settings_; }
  const Registry& registry() const { return registry_; }
  const Backend& backend() const { return *backend_; }
  const Target& target() const { return backend_->target; }
  // The graph, then the backward if there is one, then subgraphs.
  std::deque<Unit>& units() { return units_; }
  // Makes the module a training program. No Rewriter may be alive.
  void Install(Graph forward, Backward backward);

  // The running pass; for an engine, the first of its selections.
  const Pass& pass() const { return *running_.front(); }
  const std::vector<const Pass*>& selections() const { return running_; }
  void SetRunning(std::vector<const Pass*> passes) { running_ = std::move(passes); }

  // An option of the running pass, unless `owner` names another.
  template <class T>
  const T& option(std::string_view name, std::string_view owner = {}) const {
    return settings_.Get<T>(KeyOf(name, owner));
  }
  // The items of an option that has commas between them.
  std::vector<std::string> list_option(std::string_view name, std::string_view owner = {}) const {
    return settings_.GetList(KeyOf(name, owner));
  }
  // For an option whose default depends on the target.
  int64_t option_or(std::string_view name, int64_t by_target, std::string_view owner = {}) const {
    return settings_.WasSet(KeyOf(name, owner)) ? option<int64_t>(name, owner) : by_target;
  }
  // `profit: always` applies every legal rewrite.
  bool ignores_cost() const { return ignores_cost_; }
  Policies& policies() { return policies_; }
  // For a threshold, which guides profit: a proof, or else what the option `if_undecided` says.
  bool IsAtMost(const Size& a, const Size& b, std::string_view owner = {}) const;

  void ThrowIfCancelled() const {
    if (stop_.stop_requested()) throw Cancelled();
  }

  // Whether `rewrite_limit` allows no more.
  bool is_spent() const { return rewrites_left_ == 0; }
  // Records the outcome, unless it says nothing or repeats a refusal.
  void Report(const Pass& pass, const Label& node, Outcome outcome);
  std::deque<Remark>& remarks() { return remarks_; }
  // A pass that runs again need not say it again.
  void Warn(std::string warning);
  std::vector<std::string>& warnings() { return warnings_; }
  // A warning that the user did not get what they asked for, which a host must show.
  void WarnOfUnmetRequest(std::string warning);
  std::vector<std::string>& unmet_requests() { return unmet_requests_; }

 private:
  void ListUnits();
  std::string KeyOf(std::string_view name, std::string_view owner) const {
    return fmt::format("{}.{}", owner.empty() ? std::string_view(pass().name) : owner, name);
  }

  Module& module_;
  const Registry& registry_;
  const Settings& settings_;
  std::unique_ptr<const Backend> backend_;
  bool ignores_cost_;
  int64_t rewrites_left_;
  Policies policies_;
  std::stop_token stop_;
  Typer typer_;
  std::deque<Unit> units_;
  std::vector<const Pass*> running_;
  std::deque<Remark> remarks_;
  std::vector<std::string> warnings_, unmet_requests_;
  absl::flat_hash_set<std::tuple<const Pass*, const char*, OriginId>> refusals_;
};

}  // namespace graphopt
