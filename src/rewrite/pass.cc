#include "rewrite/pass.h"

#include <algorithm>

namespace graphopt {
namespace {

std::unique_ptr<const Backend> SelectBackend(const Settings& settings, const Module& module) {
  // A pair has its backward, and its types no longer say which weights are trained.
  const Host host{.runs_autograd = !module.backward,
                  .folds_constants = settings.Get<bool>("assume_folding") && !module.backward,
                  .allows_tf32 = settings.Get<bool>("assume_tf32"),
                  .is_torch_compile = settings.Get<bool>("assume_torch_compile")};
  const Target& target = *settings.TargetFor(module);
  if (settings.Get<bool>("assume_fusion")) return std::make_unique<CodeGenerator>(target, host);
  return std::make_unique<EagerBackend>(target, host);
}

}  // namespace

PassContext::PassContext(Module& module, const OpTable& ops, const Registry& registry,
                         const Settings& settings, std::stop_token stop)
    : module_(module),
      registry_(registry),
      settings_(settings),
      backend_(SelectBackend(settings, module)),
      ignores_cost_(settings.Get<std::string>("profit") == "always"),
      rewrites_left_(settings.Get<int64_t>("rewrite_limit")),
      policies_(module, settings.tuning_table(), ignores_cost_),
      stop_(std::move(stop)),
      typer_(ops, *module.pool) {
  ListUnits();
}

void PassContext::ListUnits() {
  units_.clear();
  for (Graph* graph : module_.AllGraphs()) {
    units_.emplace_back(*graph, units_.size() >= (module_.backward ? 2 : 1));
  }
}

void PassContext::Install(Graph forward, Backward backward) {
  const Cause* unused = module_.pool->Intern(Cause{pass().name, "not-needed"});
  for (const OriginId origin : module_.LiveOrigins()) module_.origins.NoteRemoval(origin, unused);
  module_.graph = std::move(forward);
  module_.backward = std::move(backward);
  backend_ = SelectBackend(settings_, module_);
  ListUnits();
  ++units_.front().edits;
}

Option UndecidedOption() {
  return {"if_undecided",
          "example",
          "Where a symbolic size may be on either side of a threshold: go by its example, or not",
          {"example", "apply", "decline"}};
}

bool PassContext::IsAtMost(const Size& a, const Size& b, std::string_view owner) const {
  const Truth truth = ProveLessEqual(a, b);
  if (truth != Truth::kUnknown) return truth == Truth::kYes;
  const auto& policy = option<std::string>("if_undecided", owner);
  return policy == "example" ? a.Estimate() <= b.Estimate() : policy == "apply";
}

void PassContext::Warn(std::string warning) {
  if (std::ranges::count(warnings_, warning) == 0) warnings_.push_back(std::move(warning));
}

void PassContext::WarnOfUnmetRequest(std::string warning) {
  unmet_requests_.push_back(warning);
  Warn(std::move(warning));
}

void PassContext::Report(const Pass& pass, const Label& node, Outcome outcome) {
  if (outcome.code.empty()) return;
  if (outcome.applied) {
    module_.numerics = std::max(module_.numerics, pass.numerics);
    if (rewrites_left_ > 0) --rewrites_left_;
  } else if (!refusals_.emplace(&pass, outcome.code.data(), node.origin).second) {
    return;
  }
  remarks_.push_back({std::move(outcome), &pass, node});
}

}  // namespace graphopt
