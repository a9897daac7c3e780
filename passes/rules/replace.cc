#include "passes/rules/replace.h"

#include <algorithm>

#include "passes/rules/graph_terms.h"
#include "rules/load.h"
#include "rules/resolve.h"

namespace graphopt::rules {
namespace {

bool IsLowered(Rewriter& rewriter) { return rewriter.context().module().stage == Stage::kPostGrad; }

// The other passes expect normal forms, and after `lower` no composites.
class Stager final : public ExpandingBuilder {
 public:
  Stager(Rewriter& rewriter, Mode mode)
      : ExpandingBuilder(rewriter.ops(), mode, IsLowered(rewriter)), rewriter_(rewriter) {}
  const Type& type(Ref ref) const override { return rewriter_.type(ref); }

 private:
  Arg EmitExpanded(const Op& op, Args args) override { return rewriter_.Emit(op, std::move(args)); }

  Rewriter& rewriter_;
};

// Leaves out the views and casts that give their operand back.
class WithoutNoOps final : public ExpandingBuilder {
 public:
  WithoutNoOps(Terms& terms, Mode mode)
      : ExpandingBuilder(terms.ops(), mode, /*lowers=*/false), terms_(terms) {}
  const Type& type(Ref ref) const override { return terms_.type(ref); }

 private:
  Arg EmitExpanded(const Op& op, Args args) override {
    const bool is_idle = IsTransparent(op) && op.is_no_op && op.is_no_op({op, args, *this, mode()});
    return is_idle ? args.front() : terms_.Emit(op, std::move(args));
  }

  Terms& terms_;
};

std::optional<Outcome> CheckNodes(const Match& match, Rewriter& rewriter, NodeId root) {
  const Graph& graph = rewriter.graph();
  const Rule& rule = match.bindings.rule();
  const Args results = match.bindings.Get(rule.pattern.results);
  const Args variables = match.bindings.Get(rule.signature.results);
  for (const NodeId node : match.nodes) {
    if (graph[node].has_recorded_types)
      return Missed(kNotProvable, "the types of {} are not known for sure",
                    rewriter.blame().Call(node));
    if (std::optional<Outcome> refusal =
            node != root ? rewriter.WhyNotMove(node, root) : std::nullopt) {
      refusal->message =
          fmt::format("it takes in {}, but {}", rewriter.blame().Call(node), refusal->message);
      return refusal;
    }
  }
  Storage& storage = rewriter.facts().storage();
  for (const Arg& result : results) {
    if (std::ranges::count(variables, result) > 0)
      return Missed(kResultsApart, "one of its results is also one of its operands");
    // The replacement's backward may read what the pattern's did not.
    const ValueId value = ToValue(result);
    if (graph.type(value).requires_grad && storage.IsWrittenAfter(value, graph.producer(value)))
      return Missed(kResultWritten, "the backward may need a result that is {}",
                    rewriter.blame().Write(value));
  }
  for (const Arg& variable : variables) {
    const auto needs_gradient = [&](const Arg& result) {
      return rewriter.tensor(result).requires_grad;
    };
    if (variable.is<Ref>() && storage.IsWrittenAfter(ToValue(variable), root) &&
        std::ranges::any_of(results, needs_gradient))
      return Missed(kOperandWritten, "the backward may need an operand that is {}",
                    rewriter.blame().Write(ToValue(variable)));
  }
  return std::nullopt;
}

// A call that stays for another user would be computed twice.
std::optional<Outcome> CheckIntermediates(const Match& match, Rewriter& rewriter) {
  const Graph& graph = rewriter.graph();
  const Args results = match.bindings.Get(match.bindings.rule().pattern.results);
  const absl::flat_hash_set<NodeId> inside(match.nodes.begin(), match.nodes.end());
  const auto is_result = [&](ValueId value) {
    return std::ranges::count(results, ToArg(value)) > 0;
  };
  for (const NodeId node : match.nodes) {
    for (const ValueId value : graph.results(node)) {
      const Values sources = SourcesOf(graph, value);
      const NodeId maker = graph.producer(sources.back());
      if (std::ranges::any_of(sources, is_result) || !inside.contains(maker) ||
          graph.num_operands(maker) == 0 || ViewedOperand(graph, maker))
        continue;
      for (const Graph::UseId use : graph.uses(value)) {
        const NodeId user = graph[use].user;
        if (inside.contains(user) || (!graph.is_used(user) && IsRemovable(graph, user))) continue;
        return Missed(kIntermediateUsed, "the result of {} is also {}", rewriter.blame().Call(node),
                      graph[user].is_call() ? "used by " + rewriter.blame().Call(user)
                                            : "returned, or saved for the backward");
      }
    }
  }
  return std::nullopt;
}

// Under torch.compile, all of a graph's outputs get gradients if one does.
bool GetGradientsTogether(const Match& match, Rewriter& rewriter) {
  absl::flat_hash_set<GradientPaths::Set> sets;
  for (const Arg& result : match.bindings.Get(match.bindings.rule().pattern.results)) {
    if (rewriter.tensor(result).requires_grad)
      sets.insert(rewriter.facts().gradient_paths()[ToValue(result)]);
  }
  return sets.size() <= 1 || (rewriter.context().backend().host.is_torch_compile &&
                              !sets.contains(GradientPaths::kEmpty));
}

// A trusted rule's word is that the op gives new, contiguous tensors like those that it replaces.
Arg EmitUnknown(const Bindings& bindings, StepId id, Rewriter& rewriter) {
  const Rule& rule = bindings.rule();
  Results types;
  for (const size_t result : ResultsGivenBy(rule, id)) {
    Type& type = types.emplace_back(rewriter.tensor(bindings.Get(rule.pattern.results[result])));
    type.strides = ContiguousStrides(type.shape);
  }
  return rewriter.EmitUnknown(bindings.Fill(id, 0), types,
                              std::ranges::count(rule.replacement.results, id) == 0);
}

// Whether it views a tensor that the match makes, and that nothing else sees. A lowered `linear`
// ends so. Such a view is as good as a tensor of its own.
bool ViewsOwnBuffer(const Match& match, const Graph& graph, ValueId result) {
  const Args results = match.bindings.Get(match.bindings.rule().pattern.results);
  for (ValueId value = result;;) {
    const NodeId node = graph.producer(value);
    if (std::ranges::count(match.nodes, node) == 0) return false;
    if (EffectsOf(graph, node).aliases.empty()) return value != result;
    value = graph.operand(node, 0);
    if (graph.num_results(node) > 1 || !graph.has_one_use(value) ||
        std::ranges::count(results, ToArg(value)) > 0)
      return false;
  }
}

// Whether the way up from a view has only plain ones: none that may as well be a copy, as that of
// `contiguous`, and none of several, which autograd does not let a caller write to.
bool IsPlainView(const Graph& graph, ValueId value, const Args& variables) {
  while (std::ranges::count(variables, ToArg(value)) == 0) {
    const NodeId node = graph.producer(value);
    const Effects effects = EffectsOf(graph, node);
    if (graph[node].call == nullptr || effects.aliases.empty()) break;
    value = graph.operand(node, effects.aliases.front());
    const bool surely_views =
        graph[node].call->op->stride_use != StrideUse::kViewOrCopy ||
        (OpName(graph, node) == "reshape" && graph.type(value).is_contiguous());
    if (!surely_views || graph[node].returns_tuple) return false;
  }
  return true;
}

void ReplaceView(Rewriter& rewriter, ValueId old_value, Arg value, const Args& all) {
  const Graph& graph = rewriter.graph();
  Storage& storage = rewriter.facts().storage();
  const ValueId buffer = storage.Root(ToValue(value));
  const auto shares = [&](const Arg& each) { return storage.Root(ToValue(each)) == buffer; };
  const NodeId last = graph.producer(ToValue(value));
  const bool is_restricted = (storage.IsWritten(old_value) || storage.Escapes(old_value)) &&
                             !IsPlainView(graph, ToValue(value), {});
  if (is_restricted || !rewriter.IsStaged(graph.producer(buffer)) ||
      std::ranges::count_if(all, shares) > 1 || !DenseOrder(rewriter.tensor(value))) {
    value = rewriter.Emit("clone", {value});
  } else if (OpName(graph, graph.producer(old_value)) == "_unsafe_view" &&
             ViewedOperand(graph, last)) {
    // Autograd restricts writes to views, and did not take this for one.
    const bool can_hide =
        OpName(graph, last) == "reshape" && graph.type(graph.operand(last, 0)).is_contiguous();
    value = can_hide ? rewriter.Emit("_unsafe_view", rewriter.ArgumentsOf(last))
                     : rewriter.Emit("clone", {value});
  }
  rewriter.ReplaceWithFresh(old_value, value);
}

// The check has compared values, and not what a write through a view would do.
void ReplaceValue(const Match& match, Rewriter& rewriter, ValueId old_value, const Arg& value) {
  const Graph& graph = rewriter.graph();
  Storage& storage = rewriter.facts().storage();
  const Args variables = match.bindings.Get(match.bindings.rule().signature.results);
  if (storage.Root(old_value) == storage.Root(ToValue(value))) {
    if (storage.IsWritten(old_value))
      throw Declined(kAliasObservable,
                     "it would change a view of what is " + rewriter.blame().Write(old_value));
    if (storage.Escapes(old_value) && !(IsPlainView(graph, old_value, variables) &&
                                        IsPlainView(graph, ToValue(value), variables)))
      throw Declined(kAliasObservable, "the caller could tell the new view from the old");
  }
  rewriter.Replace(old_value, value);
}

void StageReplacement(const Match& match, Rewriter& rewriter, Mode mode) {
  const Rule& rule = match.bindings.rule();
  Bindings bindings = match.bindings;
  Stager stager(rewriter, mode);
  for (const StepId id : rule.replacement.steps()) {
    if (IsUnknownCall(rule[id], rewriter.ops())) {
      bindings.Set(id, 0, EmitUnknown(bindings, id, rewriter));
    } else {
      bindings.ComputeBlock({id, id + 1}, stager);
    }
  }
  const Args olds = bindings.Get(rule.pattern.results),
             news = bindings.Get(rule.replacement.results);
  if (!std::ranges::all_of(news, &Arg::is<Ref>)) GiveUp("its replacement returns no tensor");
  for (size_t i = 0; i < olds.size(); ++i) {
    const ValueId old_value = ToValue(olds[i]);
    ViewsOwnBuffer(match, rewriter.graph(), old_value)
        ? ReplaceView(rewriter, old_value, news[i], news)
        : ReplaceValue(match, rewriter, old_value, news[i]);
  }
  for (const NodeId node : match.nodes) rewriter.RelyOn(node);
}

}  // namespace

bool ChangesNothing(const Match& match, Rewriter& rewriter, NodeId root) {
  const Rule& rule = match.bindings.rule();
  const Mode mode = rewriter.graph()[root].mode;
  Terms terms(rewriter.ops(), rewriter, mode,
              IsLowered(rewriter) ? Terms::Depth::kLowered : Terms::Depth::kNormal);
  WithoutNoOps tidy(terms, mode);
  try {
    std::vector<NodeId> nodes;
    const Arg found = TermsOf(rewriter.graph(), Arg::List(match.bindings.Get(rule.pattern.results)),
                              match.bindings.Get(rule.signature.results), terms, nodes);
    const auto gives_it_back = [&](Builder& builder) {
      Bindings bindings = match.bindings;
      bindings.ComputeBlock(rule.replacement, builder);
      return Arg::List(bindings.Get(rule.replacement.results)) == found;
    };
    return gives_it_back(terms) || gives_it_back(tidy);
  } catch (const Error&) {
    return false;
  }
}

Outcome Replace(const Match& match, Rewriter& rewriter, NodeId root, SiteChecker& checker) {
  const Rule& rule = match.bindings.rule();
  const Mode mode = rewriter.graph()[root].mode;
  std::optional<Outcome> refusal = CheckNodes(match, rewriter, root);
  if (!refusal && !rule.asks_profit && !rewriter.context().ignores_cost())
    refusal = CheckIntermediates(match, rewriter);
  if (refusal) return *std::move(refusal);
  const Ruling ruling = checker.Check(match, rewriter, root);
  if (!ruling.objection.empty()) return Missed(kFailsHere, "{}", ruling.objection);
  if (ruling.joins_gradients && !GetGradientsTogether(match, rewriter))
    return Missed(kGradientPathsDiffer,
                  "its results would share a backward, and feed different outputs");
  return rewriter.PlaceBetweenUses(root, [&] {
    StageReplacement(match, rewriter, mode);
    for (const NodeId node : match.nodes) {
      const bool is_needless = ruling.keeps_errors || !MayRaise(rewriter.graph(), node);
      if (is_needless && Is(rewriter.graph(), node, Trait::kChecksData)) rewriter.Remove(node);
    }
    // A remark outlives the rule.
    const Cause* cause =
        rewriter.context().module().pool->Intern(Cause{rewriter.context().pass().name, rule.name});
    const Outcome applied =
        Applied(cause->rule, fmt::format("rewritten by the rule '{}'", rule.name));
    return rule.asks_profit ? rewriter.RefuseIfUnprofitable().value_or(applied) : applied;
  });
}

}  // namespace graphopt::rules
