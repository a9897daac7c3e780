// From the items of the option `rules` to rules that are ready to use.
#pragma once

#include <string>
#include <vector>

#include "rules/check.h"

namespace graphopt::rules {

// An item is a path, unless it has several lines. Then it is the rules themselves.
inline bool IsPath(std::string_view item) { return item.find('\n') == std::string_view::npos; }
std::vector<Source> ReadSources(const std::vector<std::string>& items);

struct CheckedRule {
  Rule rule;
  Verdict verdict;

  bool is_usable() const {
    return verdict.counterexample.empty() && (verdict.trials > 0 || rule.is_trusted);
  }
  // What the check found, with the place and the name. A counterexample takes several lines.
  std::string Describe() const;
};

// Throws Invalid for a rule that is malformed, and not for one that is wrong. One that is among
// `earlier`, which were checked with the same ops, is not checked again.
std::vector<CheckedRule> CheckRules(const std::vector<Source>& sources, const OpTable& ops,
                                    const std::vector<const CheckedRule*>& earlier = {});

// The targets that the rules call, and the table lacks.
std::vector<std::string> FindUnknownTargets(const std::vector<Source>& sources, const OpTable& ops);

// Of a step of the replacement that calls such a target: the results of the rule that it gives.
std::vector<size_t> ResultsGivenBy(const Rule& rule, StepId call);

}  // namespace graphopt::rules
