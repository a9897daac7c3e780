#include "rules/load.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "formats/files.h"
#include "rules/forms.h"
#include "rules/generator.h"
#include "rules/parser.h"
#include "rules/resolve.h"

namespace graphopt::rules {
namespace {

std::vector<Rule> ParseAll(const std::vector<Source>& sources) {
  std::vector<Rule> rules;
  for (auto source = sources.begin(); source != sources.end(); ++source) {
    if (std::ranges::count(sources.begin(), source, source->text, &Source::text) == 0)
      std::ranges::move(ParseRules(*source), std::back_inserter(rules));
  }
  return rules;
}

// Nothing says what types such an op gives, but the values that it replaces.
void CheckUnknownCalls(const Rule& rule, const OpTable& ops) {
  for (const StepId id : rule.replacement.steps()) {
    if (!IsUnknownCall(rule[id], ops) ||
        (!rule[id].is_repeated && !ResultsGivenBy(rule, id).empty()))
      continue;
    rule.Refuse(rule[id].offset,
                fmt::format("{} is unknown, so the replacement must return its results as they are",
                            rule[id].syntax.target));
  }
}

bool HoldsIfFinite(Rule& rule, const OpTable& ops, const std::vector<Example>& examples) {
  if (std::exchange(rule.assumes_finite, true)) return false;
  const Verdict verdict = Check(ops, examples);  // They refer to the rule.
  rule.assumes_finite = false;
  return verdict.counterexample.empty() && verdict.trials > 0;
}

}  // namespace

std::vector<Source> ReadSources(const std::vector<std::string>& items) {
  std::vector<Source> sources;
  sources.reserve(items.size());
  for (const std::string& item : items)
    sources.push_back(IsPath(item) ? Source{item, ReadFile(item, "a file of rules")}
                                   : Source{"", item});
  return sources;
}

std::string CheckedRule::Describe() const {
  const std::string place = rule.source->name.empty() ? "" : rule.source->Place(rule.offset) + ": ";
  const std::string subject = fmt::format("{}rule '{}'", place, rule.name);
  if (!verdict.counterexample.empty())
    return fmt::format("{} is wrong. A counterexample:\n  {}", subject,
                       fmt::join(verdict.counterexample, "\n  "));
  const std::string why = verdict.unevaluated.empty()
                              ? "its pattern gives nothing finite on the data that were tried"
                              : verdict.unevaluated;
  if (verdict.trials == 0 && rule.is_trusted)
    return fmt::format("{} is trusted, and was not checked: {}", subject, why);
  if (verdict.trials == 0)
    return fmt::format("{} cannot be checked: {}. Mark it @trusted to use it all the same", subject,
                       why);
  std::string text = fmt::format("{} holds ({}), in {} trials on {} examples", subject,
                                 kNumericsNames[static_cast<size_t>(rule.numerics)], verdict.trials,
                                 verdict.examples);
  if (verdict.undifferentiated.empty()) return text;
  return fmt::format(
      "{}. Its gradients {}, since {}", text,
      rule.is_trusted ? "are trusted" : "are unchecked, so it fires only where none is needed",
      verdict.undifferentiated);
}

std::vector<CheckedRule> CheckRules(const std::vector<Source>& sources, const OpTable& ops,
                                    const std::vector<const CheckedRule*>& earlier) {
  std::vector<Rule> rules = ParseAll(sources);
  std::map<std::string_view, const Rule*> names;
  for (Rule& rule : rules) {
    if (const auto [first, is_new] = names.emplace(rule.name, &rule); !is_new)
      rule.Refuse(rule.offset, "duplicate name: it is taken at " +
                                   first->second->source->Place(first->second->offset));
    Resolve(rule, ops);
    if (rule.is_trusted) CheckUnknownCalls(rule, ops);
  }
  std::vector<CheckedRule> checked;
  for (Rule& rule : rules) {
    const auto same = std::ranges::find_if(earlier, [&](const CheckedRule* each) {
      return each->rule.offset == rule.offset && *each->rule.source == *rule.source;
    });
    if (same != earlier.end()) {
      checked.push_back(**same);
      continue;
    }
    const std::vector<Example> examples = GenerateExamples(rule, ops);
    LearnForms(rule, ops, examples);
    Verdict verdict = Check(ops, examples);
    if (!verdict.counterexample.empty() && HoldsIfFinite(rule, ops, examples)) {
      verdict.counterexample.emplace_back(
          "It holds where inputs and results are finite. If yours are, mark it @finite");
    }
    checked.push_back({std::move(rule), std::move(verdict)});
  }
  return checked;
}

std::vector<std::string> FindUnknownTargets(const std::vector<Source>& sources,
                                            const OpTable& ops) {
  std::set<std::string> targets;
  for (const Rule& rule : ParseAll(sources)) {
    for (const Step& step : rule.steps) {
      if (IsUnknownCall(step, ops))
        targets.insert(CanonicalTarget(step.syntax.kind, step.syntax.target));
    }
  }
  return {targets.begin(), targets.end()};
}

std::vector<size_t> ResultsGivenBy(const Rule& rule, StepId call) {
  const std::vector<StepId>& results = rule.replacement.results;
  if (const auto whole = std::ranges::find(results, call); whole != results.end())
    return {static_cast<size_t>(whole - results.begin())};
  std::vector<size_t> given;
  while (true) {
    const Syntax pick{.target = "operator.getitem", .args = {Ref{call}, given.size()}};
    const auto found =
        std::ranges::find_if(results, [&](StepId id) { return rule[id].syntax == pick; });
    if (found == results.end()) return given;
    given.push_back(found - results.begin());
  }
}

}  // namespace graphopt::rules
