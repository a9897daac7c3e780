#include "passes/rules/matcher.h"

#include <absl/functional/function_ref.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "passes/rules/candidates.h"
#include "passes/rules/graph_terms.h"

namespace graphopt::rules {
namespace {

// What must match next. Each function here returns true if it did, and otherwise undoes its work.
using Next = absl::FunctionRef<bool()>;

constexpr int kEffort = 20'000, kEffortPerItem = 200;
// Later items of a list take their first match, so that its length costs no stack.
constexpr size_t kBacktrackingItems = 2;

std::string SpellArguments(const Call& call) {
  const Syntax syntax = Spell(call);
  std::vector<std::string> parts;
  for (const Arg& arg : syntax.args) parts.push_back(ToString(arg));
  for (const auto& [name, arg] : syntax.kwargs) parts.push_back(name + "=" + ToString(arg));
  return fmt::to_string(fmt::join(parts, ", "));
}

class Matcher {
 public:
  Matcher(const Rule& rule, Rewriter& rewriter, NodeId root, Miss* nearest)
      : rule_(rule),
        rewriter_(rewriter),
        graph_(rewriter.graph()),
        root_(root),
        nearest_(nearest),
        bindings_(rule) {}

  std::optional<Match> Run(size_t result, MatchFilter is_wanted) && {
    std::optional<Match> match;
    const auto take = [&] {
      std::vector<NodeId> nodes = nodes_;
      std::ranges::sort(nodes, [&](NodeId a, NodeId b) { return graph_.Precedes(a, b); });
      nodes.erase(std::ranges::unique(nodes).begin(), nodes.end());
      return is_wanted(match.emplace(Match{bindings_, std::move(nodes)}));
    };
    const auto matches = [&](ValueId value) {
      return MatchStep({rule_.pattern.results[result]}, ToArg(value),
                       [&] { return MatchOtherResults(take); });
    };
    if (std::ranges::none_of(graph_.results(root_), matches)) return std::nullopt;
    return match;
  }

 private:
  struct Place {
    StepId step;
    size_t item = 0;
  };

  bool Try(Next work) {
    if (--effort_ < 0) return false;
    const size_t bound = trail_.size(), nodes = nodes_.size(), postponed = postponed_.size(),
                 length = bindings_.length;
    const int progress = progress_;
    if (work()) return true;
    for (; trail_.size() > bound; trail_.pop_back())
      bindings_.Set(trail_.back().step, trail_.back().item, std::nullopt);
    nodes_.resize(nodes);
    postponed_.resize(postponed);
    bindings_.length = length;
    progress_ = progress;
    return false;
  }

  void Bind(Place place, Arg value) {
    bindings_.Set(place.step, place.item, std::move(value));
    trail_.push_back(place);
  }

  // Between failures that came equally far, the `weight` decides.
  bool Fails(int weight, absl::FunctionRef<std::string()> why) {
    const int score = 4 * progress_ + weight;
    if (nearest_ != nullptr && score > nearest_->progress)
      *nearest_ = {score, graph_[root_].label, why()};
    return false;
  }
  bool FailsAt(Place place, int weight, absl::FunctionRef<std::string()> why) {
    return Fails(
        weight, [&] { return fmt::format("at the step `{}`, {}", rule_[place.step].text, why()); });
  }
  std::string Describe(const Arg& value) const {
    const NodeId node = graph_.producer(FirstOf(value));
    if (graph_[node].is_call()) return rewriter_.blame().Call(node);
    return fmt::format("the input '{}'", graph_[node].label.name);
  }

  // `value` is one of the graph's, or a list of them.
  bool MatchStep(Place place, const Arg& value, Next next) {
    const Step& step = rule_[place.step];
    if (const Arg* bound = bindings_.Find(place.step, place.item)) {
      if (*bound == value) return next();
      return Fails(2, [&] {
        return fmt::format("`{}` would be both {} and {}", step.text, Describe(*bound),
                           Describe(value));
      });
    }
    if (step.kind == Step::Kind::kList) return MatchList(place, value.items(), next);
    if (step.kind == Step::Kind::kVariable && !graph_.type(ToValue(value)).is_tensor())
      return Fails(1, [&] { return fmt::format("the type of '{}' is not known", step.text); });
    return Try([&] {
      Bind(place, value);
      if (step.kind == Step::Kind::kVariable) return next();
      if (step.yield == Step::Yield::kOneResult) return MatchOneResult(place, ToValue(value), next);
      const ValueId first = FirstOf(value);
      return std::ranges::any_of(step.forms, [&](const Form& form) {
        return MatchForm(place, form, first,
                         [&] { return Prove(place, /*may_postpone=*/true, next); });
      });
    });
  }

  bool MatchOneResult(Place place, ValueId value, Next next) {
    const Place call{rule_[place.step].syntax.args.front().get<Ref>().index, place.item};
    const NodeId node = graph_.producer(value);
    if (!graph_[node].returns_tuple)
      return FailsAt(call, 0, [&] { return "the graph has " + Describe(ToArg(value)); });
    return MatchStep(call, Arg::List(graph_.results(node) | std::views::transform(ToArg)),
                     [&] { return Prove(place, true, next); });
  }

  bool MatchForm(Place place, const Form& form, ValueId value, Next next) {
    for (const ValueId source : SourcesOf(graph_, value)) {
      if (form.op == nullptr ? MatchStep({form.step, place.item}, ToArg(source), next)
                             : MatchCall(place, form, source, next))
        return true;
    }
    return false;
  }

  bool MatchCall(Place place, const Form& form, ValueId value, Next next) {
    const NodeId node = graph_.producer(value);
    if (graph_[node].call == nullptr || graph_[node].call->op != form.op) {
      const bool is_telling = graph_[node].is_call() && !IsTransparent(graph_, node);
      return FailsAt(place, is_telling ? 1 : 0,
                     [&] { return "the graph has " + Describe(ToArg(value)); });
    }
    const size_t lists = std::ranges::count(form.operands, true, &Form::is_list),
                 singles = form.operands.size() - lists;
    Values operands;
    std::ranges::copy(graph_.operands(node), std::back_inserter(operands));
    const size_t spare = operands.size() - singles;
    if (operands.size() < form.operands.size() || (lists == 0 ? spare : spare % lists) != 0) {
      return FailsAt(place, 2, [&] {
        const bool has_number = operands.size() < singles && form.op->is(Trait::kPointwise);
        return Describe(ToArg(value)) +
               (has_number
                    ? " has a number for a tensor; a number's variable is declared as `s: float`"
                    : " has another number of tensors");
      });
    }
    const auto match_operands = [&] {
      return Try([&] {
        ++progress_;
        return MatchOperands(place, form.operands, operands, lists == 0 ? 0 : spare / lists, next);
      });
    };
    if (match_operands()) return true;
    if (operands.size() != 2 || !IsCommutative(*form.op)) return false;
    std::swap(operands[0], operands[1]);
    return match_operands();
  }

  bool MatchOperands(Place place, absl::Span<const Form> forms, absl::Span<const ValueId> values,
                     size_t length, Next next) {
    if (forms.empty()) return next();
    const Form& form = forms.front();
    const size_t taken = form.is_list ? length : 1;
    const auto rest = [&] {
      return MatchOperands(place, forms.subspan(1), values.subspan(taken), length, next);
    };
    if (!form.is_list) return MatchForm(place, form, values.front(), rest);
    return MatchStep({form.step, place.item},
                     Arg::List(values.first(taken) | std::views::transform(ToArg)), rest);
  }

  bool MatchList(Place place, const Args& values, Next next) {
    const Ref* item = rule_[place.step].syntax.args.front().get_if<Ref>();
    if (item == nullptr || (bindings_.length != 0 && bindings_.length != values.size()))
      return FailsAt(place, 2, [] { return "the lists differ in length"; });
    effort_ += kEffortPerItem * static_cast<int>(values.size());
    return Try([&] {
      bindings_.length = values.size();
      return MatchItems({.step = item->index}, values, 0, next);
    });
  }

  bool MatchItems(const Form& leaf, const Args& values, size_t item, Next next) {
    const auto match = [&](Next then) {
      return MatchForm({leaf.step, item}, leaf, ToValue(values[item]), then);
    };
    if (item < std::min(kBacktrackingItems, values.size()))
      return match([&, after = item + 1] { return MatchItems(leaf, values, after, next); });
    return Try([&] {
      while (item < values.size() && match([] { return true; })) ++item;
      return item == values.size() && next();
    });
  }

  // Computes a size, a number or a list from what is bound. False if something is not.
  bool Derive(Place place) {
    const Step& step = rule_[place.step];
    if (bindings_.Find(place.step, place.item) != nullptr) return true;
    if (step.kind < Step::Kind::kCall || step.yield != Step::Yield::kLiteral) return false;
    bool is_ready = !step.is_repeated || bindings_.length > 0;
    const bool is_list = step.kind == Step::Kind::kList;
    for (size_t i = 0; i < (is_list ? std::max<size_t>(bindings_.length, 1) : 1); ++i)
      step.ForEachOperand([&](StepId operand) {
        is_ready = is_ready && Derive({operand, is_list ? i : place.item});
      });
    if (is_ready) Bind(place, bindings_.Compute(place.step, place.item, rewriter_));
    return is_ready;
  }

  bool IsReady(Place place, std::optional<StepId>& attribute) {
    bool is_ready = true;
    rule_[place.step].ForEachOperand([&](StepId id) {
      if (Derive({id, place.item})) return;
      const bool is_attribute =
          rule_[id].kind == Step::Kind::kVariable && rule_[id].sort != Sort::kTensor;
      is_attribute ? void(attribute = id) : void(is_ready = false);
    });
    return is_ready;
  }

  // A step that needs what a later one binds waits until the end.
  bool Prove(Place place, bool may_postpone, Next next) {
    return Try([&] {
      std::optional<StepId> attribute;
      Args candidates;
      try {
        if (!IsReady(place, attribute)) {
          if (!may_postpone) return false;
          postponed_.push_back(place);
          attribute.reset();
        } else if (attribute) {
          candidates = CandidatesFor(rule_[*attribute].sort, graph_,
                                     bindings_.Get(place.step, place.item), OperandsOf(place));
        } else if (!IsProved(place)) {
          return false;
        }
      } catch (const Error& error) {
        return FailsAt(place, 2, [&] { return error.what(); });
      }
      if (!attribute) return next();
      return std::ranges::any_of(candidates, [&](const Arg& candidate) {
        return Try([&] {
          Bind({*attribute, place.item}, candidate);
          return Prove(place, may_postpone, next);
        });
      });
    });
  }

  Args OperandsOf(Place place) const {
    Args operands;
    rule_[place.step].ForEachOperand([&](StepId id) {
      if (const Arg* value = bindings_.Find(id, place.item)) operands.push_back(*value);
    });
    return operands;
  }

  bool IsProved(Place place) {
    const Arg& value = bindings_.Get(place.step, place.item);
    const GraphScope scope(graph_);
    Terms terms(rewriter_.ops(), scope, graph_[root_].mode, Terms::Depth::kCanonical);
    const Arg wanted = bindings_.Compute(place.step, place.item, terms);
    if (wanted == TermsOf(graph_, value, OperandsOf(place), terms, nodes_)) {
      ++progress_;
      return true;
    }
    const NodeId node = graph_.producer(FirstOf(value));
    const Step& step = rule_[place.step];
    if (step.yield == Step::Yield::kOneResult)
      return FailsAt(place, 3,
                     [&] { return "the graph takes another result of " + Describe(value); });
    if (IsTransparent(graph_, node) && step.forms.front().op != nullptr)
      return FailsAt(place, 2, [&] { return Describe(value) + " is in the way"; });
    return FailsAt(place, 3, [&] {
      if (graph_[node].call == nullptr) return "the graph has " + Describe(value);
      return fmt::format("{} has other arguments: ({})", Describe(value),
                         SpellArguments(*graph_[node].call));
    });
  }

  bool MatchOtherResults(Next next) {
    bool are_all_bound = true;
    for (const StepId id : rule_.pattern.results) {
      if (bindings_.Find(id) != nullptr) continue;
      are_all_bound = false;
      Args bound;
      for (const Place& place : trail_) bound.push_back(bindings_.Get(place.step, place.item));
      for (const ValueId value : CandidateResults(rule_, graph_, bound, root_)) {
        if (MatchStep({id}, ToArg(value), [&] { return MatchOtherResults(next); })) return true;
      }
      FailsAt({id}, 0, [] { return "the graph has no such call nearby"; });
    }
    return are_all_bound && Conclude(next);
  }

  bool Conclude(Next next) {
    Args results = bindings_.Get(rule_.pattern.results);
    std::ranges::sort(results, {}, ToValue);
    if (std::ranges::adjacent_find(results) != results.end()) return false;
    const auto refuse = [&](const std::string& why) {
      ++progress_;
      Fails(3, [&] { return "all its steps match, but " + why; });
      --progress_;
      return false;
    };
    const auto is_tensor = [&](StepId id) { return rule_[id].sort == Sort::kTensor; };
    for (const StepId id : rule_.signature.results | std::views::filter(is_tensor)) {
      if (bindings_.Find(id) == nullptr) return false;
    }
    const Bindings without_symbols = bindings_;
    const std::optional<std::string> misfit = bindings_.BindSymbols(rewriter_);
    const bool holds = misfit ? refuse(*misfit) : ProvePostponed([&] {
      Bindings all = bindings_;
      Terms terms(rewriter_.ops(), rewriter_, graph_[root_].mode, Terms::Depth::kNormal);
      const std::optional<std::string> unmet = all.CheckConditions(terms);
      return unmet ? refuse(*unmet) : !nodes_.empty() && next();
    });
    if (!holds) bindings_ = without_symbols;
    return holds;
  }

  // One may bind an attribute that another computes with, so it takes rounds.
  bool ProvePostponed(Next next) {
    return Try([&] {
      std::vector<Place> open = postponed_;
      const auto is_proved = [&](Place place) { return Prove(place, false, [] { return true; }); };
      while (std::erase_if(open, is_proved) > 0) continue;
      return open.empty() && next();
    });
  }

  const Rule& rule_;
  Rewriter& rewriter_;
  const Graph& graph_;
  NodeId root_;
  Miss* nearest_;

  Bindings bindings_;
  std::vector<Place> trail_, postponed_;
  std::vector<NodeId> nodes_;
  int progress_ = 0, effort_ = kEffort;
};

}  // namespace

std::optional<Match> FindMatch(const Rule& rule, size_t result, Rewriter& rewriter, NodeId root,
                               MatchFilter is_wanted, Miss* nearest) {
  return Matcher(rule, rewriter, root, nearest).Run(result, is_wanted);
}

}  // namespace graphopt::rules
