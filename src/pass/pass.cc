#include "pass/pass.h"

#include <algorithm>

namespace graphopt {

PassContext::PassContext(Module& module, const OpTable& ops, const Settings& settings,
                         std::stop_token stop)
    : module_(module),
      settings_(settings),
      target_(*settings.TargetFor(module)),
      ignores_cost_(settings.Get<std::string>("profit") == "always"),
      fuses_(settings.Get<bool>("assume_fusion")),
      allows_tf32_(settings.Get<bool>("assume_tf32")),
      folds_(settings.Get<bool>("assume_folding") && !module.backward),
      rewrites_left_(settings.Get<int64_t>("rewrite_limit")),
      referee_(module, settings.tuning_table(), ignores_cost_),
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
  folds_ = false;  // A pair's types no longer say which weights are trained.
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
