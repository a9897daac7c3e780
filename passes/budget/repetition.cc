#include "passes/budget/repetition.h"

#include <algorithm>
#include <set>

namespace graphopt {
namespace {

// `args` refer to the forward's values. The form stands only if it gives the node's own types.
Repetition InForm(PassContext& context, NodeId id, std::string_view op, Args args) {
  const Graph& graph = context.module().graph;
  Repetition form;
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) {
      form.operands.push_back({ref.index});
      return Ref{static_cast<uint32_t>(form.operands.size() - 1)};
    });
  }
  form.call = context.module().pool->Intern(Call{&context.typer().ops()[op], std::move(args)});
  const Types& types =
      context.typer().Infer(form.call, graph[id].mode, TypesOf(graph, form.operands)).results;
  form.results = static_cast<uint32_t>(types.size());
  if (types.empty() || types != TypesOf(graph, graph.results(id) | std::views::take(types.size())))
    return {.obstacle = "would come out with another layout"};
  return form;
}

Repetition WithoutEffects(PassContext& context, NodeId id) {
  const Graph& graph = context.module().graph;
  const NodeCall call(graph, id);
  const auto operand = [&](std::string_view name) {
    return call.has(name) ? ToArg(call.operand(name)) : Arg();
  };
  if (call.op().name == "native_dropout") {
    const double p = call.number("p");
    return InForm(context, id, "native_dropout_backward",
                  {operand("input"), ToArg(graph.result(id, 1)), p == 1 ? 0 : 1 / (1 - p)});
  }
  return InForm(
      context, id, "_native_batch_norm_legit.no_stats",
      {operand("input"), operand("weight"), operand("bias"), true, call["momentum"], call["eps"]});
}

// A dropout that draws, or a batch norm that updates its running statistics.
bool HasFormWithoutEffects(const Graph& graph, NodeId id) {
  const std::string_view name = OpName(graph, id);
  if (name == "native_dropout") return EffectsOf(graph, id).random;
  return (name == "native_batch_norm" || name == "_native_batch_norm_legit" ||
          name == "_native_batch_norm_legit_functional") &&
         NodeCall(graph, id)["training"] == Arg(true);
}

// A custom op may draw, or keep state, without saying so in its schema.
bool IsKnownToBeDeterministic(const Node& node) {
  if (node.call != nullptr) return true;
  return CanonicalTarget(node.kind(), node.syntax->target).starts_with("aten.");
}

bool BackwardHasItsSizes(PassContext& context, const Node& node) {
  const InputSymbols& symbols = context.units()[1].facts.input_symbols();
  bool has_all = true;
  const auto check = [&](const Arg& leaf) {
    has_all &= !leaf.is<Size>() || symbols.CanCompute(leaf.get<Size>());
  };
  for (const Arg& arg : node.call != nullptr ? node.call->args : node.syntax->args)
    arg.ForEachLeaf(check);
  if (node.syntax == nullptr) return has_all;
  for (const auto& [name, arg] : node.syntax->kwargs) arg.ForEachLeaf(check);
  return has_all;
}

}  // namespace

absl::flat_hash_set<NodeId> MustSaveCalls(PassContext& context) {
  const Graph& graph = context.module().graph;
  const std::vector<std::string> list = SplitList(context.option<std::string>("must_save"));
  const std::set<std::string_view> names(list.begin(), list.end());
  absl::flat_hash_set<NodeId> calls;
  for (const NodeId id : graph.nodes()) {
    const auto is_named = [&](ValueId result) { return names.contains(graph.label(result).name); };
    if (!names.contains(graph[id].label.name) && std::ranges::none_of(graph.results(id), is_named))
      continue;
    NodeId maker = id;
    while (const ValueId viewed = ViewedOperand(graph, maker)) maker = graph.producer(viewed);
    calls.insert(maker);
  }
  return calls;
}

Repetition RepetitionOf(PassContext& context, NodeId id) {
  const Graph& graph = context.module().graph;
  const Node& node = graph[id];
  const auto is_tensor = [&](ValueId value) { return graph.type(value).is_tensor(); };
  if (!IsKnownToBeDeterministic(node)) return {.obstacle = "is no op that graphopt knows"};
  if (!std::ranges::all_of(graph.operands(id), is_tensor) || !BackwardHasItsSizes(context, node))
    return {.obstacle = "takes a size or an object that the backward lacks"};
  if (HasFormWithoutEffects(graph, id)) return WithoutEffects(context, id);
  const Effects effects = EffectsOf(graph, id);
  if (effects.random) return {.obstacle = "draws random numbers"};
  if (!effects.is_pure()) return {.obstacle = "writes, communicates or has another effect"};
  Repetition same{.results = graph.num_results(id)};
  std::ranges::copy(graph.operands(id), std::back_inserter(same.operands));
  return same;
}

Values EmitRepetition(Rewriter& backward, NodeId id, const Repetition& repetition,
                      const Values& operands) {
  const Graph& forward = backward.context().module().graph;
  Values results;
  if (repetition.call == nullptr) {
    const NodeId repeated = backward.Repeat(forward, id, operands);
    std::ranges::copy(backward.graph().results(repeated), std::back_inserter(results));
  } else {
    Args args = repetition.call->args;
    for (Arg& arg : args) arg.ReplaceRefs([&](Ref ref) { return ToArg(operands[ref.index]); });
    backward.Emit(*repetition.call->op, std::move(args)).ForEachLeaf([&](const Arg& result) {
      results.push_back(ToValue(result));
    });
  }
  backward.CreditAlone(results.front(), forward[id].label.origin);
  return results;
}

}  // namespace graphopt
