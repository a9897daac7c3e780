// Adds up many terms in one reduction.
//
//   before:  y = add(add(add(a, b), c), d)      after:  y = sum(stack([a, b, c, d]), 0)
//
// Legal:    the terms are floats of one type, which nothing writes, and nothing else reads a
//           partial sum. A first term of zero is left out. A reduction starts from +0, so some
//           term must be known not to be -0, unless only matmuls and sums read the result.
// Pays:     by the cost model: above all where the terms are a batched call's, and the stack goes.
// Numerics: reassociating.
// Cost:     linear.
#include <algorithm>
#include <array>

#include "analysis/shared_gradients.h"
#include "passes/layout/layout.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr size_t kMinTerms = 4;

bool IsPlainAdd(const Graph& graph, NodeId id) {
  return OpName(graph, id) == "add.Tensor" && !graph[id].has_recorded_types &&
         graph[id].call->args[2] == Arg(1);
}

// Whether `value` is a partial sum of `user`.
bool IsPartial(const Graph& graph, ValueId value, NodeId user) {
  const NodeId inner = graph.producer(value);
  if (!IsPlainAdd(graph, inner) || !IsPlainAdd(graph, user) || !graph.has_one_use(value))
    return false;
  const auto is_term = [](const Arg& arg) {
    return arg.is<Ref>() || arg == Arg(0) || arg == Arg(0.0);
  };
  const Type &part = graph.type(value), &whole = graph.type(graph.result(user));
  return is_term(graph[inner].call->args[0]) && is_term(graph[inner].call->args[1]) &&
         graph.num_operands(user) == 2 && graph[inner].mode == graph[user].mode &&
         part.shape == whole.shape && part.dtype == whole.dtype;
}

bool MayBeNegativeZero(Rewriter& rewriter, ValueId value) {
  constexpr int kMaxSteps = 16;
  const Graph& graph = rewriter.graph();
  for (int step = 0; step < kMaxSteps && !rewriter.facts().storage().IsWritten(value); ++step) {
    const NodeId id = graph.producer(value);
    if (Is(graph, id, Trait::kZeros) || Is(graph, id, Trait::kAccumulates) ||
        Is(graph, id, Trait::kNeverNegative))
      return false;
    if (!IsLayoutOp(graph, id) && !Is(graph, id, Trait::kKeepsSign)) break;
    value = graph.operand(id, 0);
  }
  return true;
}

// Python's `sum` starts with one.
bool AddsZero(const Graph& graph, NodeId add) { return graph.num_operands(add) == 1; }

// A chain of additions gives -0 if all its terms are, and a reduction never does.
bool MayLoseNegativeZero(Rewriter& rewriter, ValueId sum,
                         const std::vector<std::pair<ValueId, NodeId>>& terms) {
  const Graph& graph = rewriter.graph();
  bool is_sign_seen = false;
  for (const Graph::UseId use : graph.uses(sum))
    is_sign_seen |= !Is(graph, graph[use].user, Trait::kAccumulates);
  return is_sign_seen && std::ranges::all_of(terms, [&](const auto& term) {
           return !AddsZero(graph, term.second) && MayBeNegativeZero(rewriter, term.first);
         });
}

bool IsViewOfOne(const Rewriter& rewriter, ValueId value) {
  const Graph& graph = rewriter.graph();
  while (value && rewriter.IsStaged(graph.producer(value)))
    value = ViewedOperand(graph, graph.producer(value));
  return static_cast<bool>(value);
}

Outcome MergeSum(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  if (!IsPlainAdd(graph, id)) return {};
  const ValueId result = graph.result(id);
  const Type& type = graph.type(result);
  if (!IsFloat(type.dtype) ||
      (graph.has_one_use(result) && IsPartial(graph, result, graph[*graph.uses(result)].user)))
    return {};

  std::vector<std::pair<ValueId, NodeId>> terms, open = {{result, {}}};
  while (!open.empty()) {
    const auto [value, user] = open.back();
    open.pop_back();
    if (user && !IsPartial(graph, value, user)) {
      terms.emplace_back(value, user);
      continue;
    }
    const NodeId add = graph.producer(value);
    for (const ValueId operand : graph.operands(add) | std::views::reverse)
      open.emplace_back(operand, add);
  }
  if (terms.size() < kMinTerms) return {};

  Storage& storage = rewriter.facts().storage();
  std::vector<ValueId> stacked;
  for (const auto& [term, user] : terms) {
    const Type& own = graph.type(term);
    if (own.shape != type.shape || own.dtype != type.dtype || own.device != type.device ||
        !own.is_tensor())
      return {};
    rewriter.RelyOn(user);
    if (!Is(graph, graph.producer(term), Trait::kZeros) || storage.IsWritten(term) ||
        own.requires_grad)
      stacked.push_back(term);
  }
  if (stacked.size() < kMinTerms) return {};
  if (MayLoseNegativeZero(rewriter, result, terms))
    return Missed(kNotProvable, "all the terms may be -0, which a reduction would sum to +0");
  const auto reaches_input = [&](const auto& term) {
    return MayBecomeInputsGradient(graph, rewriter.facts().gradient_paths(), term.first,
                                   term.second);
  };
  const Arg all = Layout(rewriter).EmitConcat(stacked, ConcatKind::kStack, 0, id);
  // The slices of one tensor need no stack, and autograd copies their expanded gradient.
  if (!IsViewOfOne(rewriter, ToValue(all)) && std::ranges::any_of(terms, reaches_input))
    return Missed(kAliasObservable, "a reduction would give inputs views of one gradient");
  rewriter.Replace(result, rewriter.Emit("sum.dim_IntList", {all, Arg::List({0})}));
  return rewriter.RefuseIfUnprofitable().value_or(
      Applied("long-sum", fmt::format("{} terms in one sum", stacked.size())));
}

}  // namespace

Pass MakeMergeSums() {
  return {.name = "merge_sums",
          .summary = "Turns a long chain of additions into one reduction",
          .stages = {Stage::kPreGrad},
          .numerics = Numerics::kReassociating,
          .run = ForEachCall({MergeSum}),
          .needs_normal_form = true};
}

}  // namespace graphopt
