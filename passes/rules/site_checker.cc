#include "passes/rules/site_checker.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "rules/check.h"
#include "rules/resolve.h"

namespace graphopt::rules {
namespace {

Ruling RuleOn(const Rule& rule, const OpTable& ops, const Example& site) {
  Ruling ruling;
  std::string unchecked;
  try {
    for (const Example& example : ExamplesLike(ops, site)) {
      const Verdict verdict = Check(ops, {example});
      if (!verdict.counterexample.empty())
        return {fmt::format("it is wrong here. A counterexample: {}",
                            fmt::join(verdict.counterexample, "; "))};
      ruling.joins_gradients |= verdict.joins_gradients;
      if (!verdict.undifferentiated.empty()) unchecked = verdict.undifferentiated;
      if (verdict.trials > 0) continue;
      if (!verdict.unevaluated.empty()) {
        unchecked = verdict.unevaluated;
      } else if (std::ranges::count(example.Sizes(), 0) == 0) {
        unchecked = "nothing finite could be compared";
      }
    }
  } catch (const Error& error) {
    unchecked = error.what();
  }
  if (!unchecked.empty() && !rule.is_trusted)
    ruling.objection = "it cannot be checked here: " + unchecked;
  ruling.joins_gradients |= !unchecked.empty();
  return ruling;
}

// A custom kernel is never given a bad index, which might crash it.
bool IsKnownToKeepErrors(const Rule& rule, const OpTable& ops, const Example& site) {
  return !CallsCustomOp(rule, ops) && KeepsErrors(ops, ExamplesLike(ops, site).front());
}

}  // namespace

bool MayRaise(const Graph& graph, NodeId node) {
  if (!Is(graph, node, Trait::kChecksData)) return false;
  if (!Is(graph, node, Trait::kPointwise)) return true;
  const NodeCall call(graph, node);
  const bool has_fixed_divisor =
      call.has("other") && IsNumber(call["other"]) && call.number("other") != 0;
  return !call.has("other") ||
         (!IsFloat(graph.type(graph.result(node)).dtype) && !has_fixed_divisor);
}

Ruling SiteChecker::Check(const Match& match, Rewriter& rewriter, NodeId root) {
  const Rule& rule = match.bindings.rule();
  const Example site = SiteOf(match.bindings, rewriter, rewriter.graph()[root].mode);
  const auto whole_type = [&](size_t tensor) { return graphopt::ToString(site.tensors[tensor]); };
  const std::string key = fmt::format("{} {} {} {}", rule.name, site.mode.grad,
                                      site.mode.autocast ? Name(*site.mode.autocast) : "",
                                      fmt::join(site.Describe(whole_type), ","));
  if (const auto known = rulings_.find(key); known != rulings_.end()) return known->second;
  Ruling ruling = RuleOn(rule, rewriter.ops(), site);
  const auto may_raise = [&](NodeId node) { return MayRaise(rewriter.graph(), node); };
  if (ruling.objection.empty() && std::ranges::any_of(match.nodes, may_raise))
    ruling.keeps_errors = rule.is_trusted || IsKnownToKeepErrors(rule, rewriter.ops(), site);
  return rulings_[key] = ruling;
}

}  // namespace graphopt::rules
