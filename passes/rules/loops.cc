#include "passes/rules/loops.h"

#include <algorithm>

namespace graphopt::rules {
namespace {

// A rule that grows the graph never repeats itself. The sweep's own limit lies beyond this.
constexpr size_t kMaxFamily = 12;

Args VariablesOf(const Match& match) {
  return match.bindings.Get(match.bindings.rule().signature.results);
}

}  // namespace

Id<Loops::Family> Loops::FamilyOf(const Match& match) {
  const bool is_all_new = std::ranges::all_of(
      match.nodes, [&](NodeId node) { return static_cast<bool>(makers_[node]); });
  return is_all_new ? makers_[match.nodes.back()] : Id<Family>();
}

std::vector<const Rule*> Loops::Find(const Match& match) {
  const Id<Family> id = FamilyOf(match);
  if (!id) return {};
  const Family& family = families_[id.index];
  const Rule* rule = &match.bindings.rule();
  const auto is_same_rule = [&](const Firing& firing) { return firing.rule == rule; };
  auto first =
      std::ranges::find_if(family, [&, variables = VariablesOf(match)](const Firing& firing) {
        return is_same_rule(firing) && firing.variables == variables;
      });
  if (first == family.end() && family.size() >= kMaxFamily)
    first = std::ranges::find_if(family, is_same_rule);
  std::vector<const Rule*> rules;
  for (; first != family.end(); ++first) {
    if (std::ranges::count(rules, first->rule) == 0) rules.push_back(first->rule);
  }
  return rules;
}

void Loops::Record(const Match& match, NodeId first, NodeId end) {
  Id<Family> id = FamilyOf(match);
  if (!id) {
    id = {static_cast<uint32_t>(families_.size())};
    families_.emplace_back();
  }
  families_[id.index].push_back({&match.bindings.rule(), VariablesOf(match)});
  for (NodeId node = first; node < end; ++node.index) makers_[node] = id;
}

}  // namespace graphopt::rules
