#include "pass/pass.h"

#include <algorithm>

namespace graphopt {

PassContext::PassContext(Module& module, const OpTable& ops, const Settings& settings)
    : module_(module),
      settings_(settings),
      target_(FindTarget(settings.Get<std::string>("target"), module)),
      ignores_cost_(settings.Get<std::string>("profit") == "always"),
      typer_(ops, *module.pool) {
  for (Graph* graph : module.AllGraphs()) {
    units_.emplace_back(*graph, units_.size() >= (module.backward ? 2 : 1));
  }
}

void PassContext::Report(const Pass& pass, const Label& node, Outcome outcome) {
  if (outcome.code.empty()) return;
  if (outcome.applied) {
    module_.numerics = std::max(module_.numerics, pass.numerics);
  } else if (!refusals_.emplace(&pass, outcome.code.data(), node.origin).second) {
    return;
  }
  remarks_.push_back({&pass, outcome.applied, outcome.code, node, std::move(outcome.message)});
}

}  // namespace graphopt
