// Applies the rules that the option `rules` names: docs/rules.md.
//
//   rule:    x * sigmoid(x) -> silu(x)
//   before:  s = sigmoid(h)          after:  y = silu(h)
//            y = mul(s, h)
//
// Legal:    the rule has passed its check, and passes it again with this place's dtypes,
// broadcasts,
//           attributes and modes. The rewriter answers for storage.
// Pays:     on its author's word, or by the cost model if the rule asks.
// Numerics: the rule's own class.
// Cost:     for each node, a walk down an index of all the patterns.
#include <fmt/ranges.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "passes/rules/graph_terms.h"
#include "passes/rules/index.h"
#include "passes/rules/loops.h"
#include "passes/rules/replace.h"
#include "rules/load.h"

namespace graphopt {
namespace rules {
namespace {

constexpr Reason kNearMiss{
    "near-miss", "A rule matched nowhere, and came nearest here.",
    "Compare the step with the graph: `graphopt opt --passes normalize` shows what patterns see."};
constexpr Reason kRulesLoop{"rules-loop",
                            "Rules keep rewriting what they have made, so they were stopped.",
                            "Drop one of them, or give them conditions that exclude each other."};

struct RuleSet {
  RuleSet(std::vector<Source> given, const OpTable& table,
          const std::vector<const CheckedRule*>& earlier)
      : sources(std::move(given)), ops(&table), checked(CheckRules(sources, table, earlier)) {
    for (uint32_t i = 0; i < checked.size(); ++i) {
      if (!checked[i].is_usable()) Fail("{}", checked[i].Describe());
      index.Add(checked[i].rule, i);
    }
  }

  std::vector<Source> sources;
  const OpTable* ops;
  std::vector<CheckedRule> checked;
  Index index;
};

// Spares a host that optimizes many graphs the check for each. A copy starts empty, since a
// registry is copied in order to go with other ops.
class RecentSets {
 public:
  RecentSets() = default;
  RecentSets(const RecentSets& /*other*/) {}
  RecentSets& operator=(const RecentSets&) = delete;

  std::shared_ptr<const RuleSet> Load(std::vector<Source> sources, const OpTable& ops) {
    constexpr size_t kKept = 16;
    const auto recent = Snapshot();
    std::vector<const CheckedRule*> earlier;
    for (const std::shared_ptr<const RuleSet>& set : recent) {
      if (set->ops != &ops) continue;
      if (set->sources == sources) return set;
      for (const CheckedRule& each : set->checked) earlier.push_back(&each);
    }
    auto set = std::make_shared<const RuleSet>(std::move(sources), ops, earlier);
    const std::scoped_lock lock(mutex_);
    if (sets_.size() == kKept) sets_.pop_back();
    return sets_.emplace_front(std::move(set));
  }

 private:
  std::list<std::shared_ptr<const RuleSet>> Snapshot() {
    const std::scoped_lock lock(mutex_);
    return sets_;
  }

  std::mutex mutex_;
  std::list<std::shared_ptr<const RuleSet>> sets_;
};

// One node for each op with the same ops above it. A model repeats its layers.
std::vector<NodeId> DistinctCalls(const Graph& graph) {
  constexpr size_t kMaxPerOp = 64;
  SideTable<NodeId, std::array<uint64_t, 4>> shapes;  // Of the ops within so many steps.
  absl::flat_hash_map<const Call*, uint64_t> numbers;
  absl::flat_hash_map<const Op*, size_t> counts;
  absl::flat_hash_set<uint64_t> seen;
  std::vector<NodeId> calls;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].call == nullptr) continue;
    std::array<uint64_t, 4> shape{};
    shape.fill(numbers.emplace(graph[id].call, numbers.size() + 1).first->second);
    for (const ValueId operand : graph.operands(id)) {
      for (size_t i = 1; i < shape.size(); ++i)
        shape[i] = (shape[i] * 0x9E3779B97F4A7C15) ^ (shapes[graph.producer(operand)][i - 1] * 31);
    }
    shapes[id] = shape;
    if (seen.insert(shape.back()).second && ++counts[graph[id].call->op] <= kMaxPerOp)
      calls.push_back(id);
  }
  return calls;
}

class ApplyRules final : public PassInstance {
 public:
  explicit ApplyRules(std::shared_ptr<const RuleSet> set)
      : set_(std::move(set)), states_(set_->checked.size()) {}

  void Run(PassContext& context) override {
    for (Unit& unit : context.units()) {
      Rewriter rewriter(context, unit);
      Loops loops;
      std::vector<Entry> entries;
      rewriter.Sweep([&](NodeId id) {
        if (unit.graph[id].call == nullptr || !unit.graph.is_used(id)) return;
        set_->index.Find(unit.graph, id, entries);
        for (const Entry entry : entries) {
          if (!states_[entry.rule].is_stopped && TryRule(rewriter, loops, entry, id)) return;
        }
      });
      if (std::ssize(states_) <= context.option<int64_t>("max_explained")) FindMisses(rewriter);
    }
  }

  void Finish(PassContext& context) override {
    for (size_t i = 0; i < states_.size(); ++i) {
      const Miss& miss = states_[i].nearest;
      if (states_[i].has_matched || miss.progress < 0) continue;
      context.remarks().push_back(
          {Missed(kNearMiss, "the rule '{}' matched nowhere. Its nearest miss: {}",
                  set_->checked[i].rule.name, miss.why),
           &context.pass(), miss.root});
    }
  }

 private:
  struct State {
    bool has_matched = false, is_stopped = false;
    Miss nearest;
  };

  bool TryRule(Rewriter& rewriter, Loops& loops, Entry entry, NodeId root) {
    const Rule& rule = set_->checked[entry.rule].rule;
    const std::optional<Match> match =
        FindMatch(rule, entry.result, rewriter, root, [&](const Match& each) {
          states_[entry.rule].has_matched = true;
          return !ChangesNothing(each, rewriter, root);
        });
    if (!match) return false;
    PassContext& context = rewriter.context();
    const Numerics numerics = std::max(context.module().numerics, rule.numerics);
    const NodeId first{rewriter.graph().id_limit()};
    const bool applied = rewriter.Try(context.pass(), root, [&] {
      Outcome outcome =
          Rewriter::Attempt([&] { return Replace(*match, rewriter, root, checker_); });
      if (outcome.applied) {
        const std::vector<const Rule*> loop = loops.Find(*match);
        return loop.empty() ? outcome : Stop(context, loop);
      }
      outcome.message = fmt::format("the rule '{}' matches, but {}", rule.name, outcome.message);
      return outcome;
    });
    if (!applied) return false;
    context.module().numerics = numerics;
    loops.Record(*match, first, {rewriter.graph().id_limit()});
    return true;
  }

  Outcome Stop(PassContext& context, const std::vector<const Rule*>& loop) {
    std::vector<std::string> names;
    for (const Rule* rule : loop) {
      const auto is_it = [&](const CheckedRule& each) { return &each.rule == rule; };
      states_[std::ranges::find_if(set_->checked, is_it) - set_->checked.begin()].is_stopped = true;
      names.push_back(fmt::format("the rule '{}'", rule->name));
    }
    Outcome outcome =
        loop.size() == 1
            ? Missed(kRulesLoop, "{} keeps rewriting its own result, so it was stopped",
                     names.front())
            : Missed(kRulesLoop, "{} undo each other, so they were stopped",
                     fmt::join(names, " and "));
    context.Warn(outcome.message);
    return outcome;
  }

  void FindMisses(Rewriter& rewriter) {
    if (std::ranges::all_of(states_, &State::has_matched)) return;
    const Graph& graph = rewriter.graph();
    const std::vector<NodeId> calls = DistinctCalls(graph);
    for (size_t i = 0; i < states_.size(); ++i) {
      if (states_[i].has_matched) continue;
      const Rule& rule = set_->checked[i].rule;
      Miss& nearest = states_[i].nearest;
      // Anything that comes no further has failed at the pattern's last call.
      if (nearest.progress < 0)
        nearest = {1, graph[graph.last()].label,
                   fmt::format("the graph has no call like its last step, `{}`",
                               rule[rule.pattern.results.back()].text)};
      for (size_t result = 0; result < rule.pattern.results.size(); ++result) {
        for (const NodeId id : calls)
          FindMatch(rule, result, rewriter, id, [](const Match&) { return true; }, &nearest);
      }
    }
  }

  std::shared_ptr<const RuleSet> set_;
  std::vector<State> states_;
  SiteChecker checker_;
};

}  // namespace
}  // namespace rules

Pass MakeApplyRules() {
  return {
      .name = "apply_rules",
      .summary = "Applies your own rules, those that the option `rules` names",
      .numerics = Numerics::kReassociating,
      .options = {{"max_explained", int64_t{32},
                   "With more rules than this, near misses are reported only in artifacts"}},
      .reasons = {rules::kNearMiss, rules::kIntermediateUsed, rules::kFailsHere, rules::kRulesLoop},
      .instantiate =
          [recent = rules::RecentSets()](const OpTable& ops, const Settings& settings) mutable {
            return std::make_unique<rules::ApplyRules>(
                recent.Load(rules::ReadSources(settings.GetList("rules")), ops));
          },
      .is_opt_in = true,
      .enabled_by = "rules",
      .is_users = true,
      .needs_normal_form = true};
}

}  // namespace graphopt
