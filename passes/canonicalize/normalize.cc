// Brings each way of writing a call to one form, so that later passes match only that.
//
//   before:  a, b = x.chunk(2, -1)
//            y = torch.concat((b, a), axis=-1)
//   after:   a, b = aten.split_with_sizes.default(x, [4, 4], 1)
//            y = aten.cat.default([b, a], 1)
//
// Legal:    always; the op table gives each op's normal form.
// Pays:     through the passes that follow.
// Numerics: bit-exact.
#include "passes/canonicalize/normalize.h"

#include "analysis/recorded_types.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kUnknownArguments{
    "unknown-arguments",
    "The op is known, but not with these arguments, so it is treated as unknown.",
    "Nothing moves across this call. Drop the unusual argument, such as out=, or declare the "
    "call's effects."};

constexpr std::string_view kNormalForm = "normal-form", kViewAsReshape = "view-as-reshape";

// A view that provably succeeds is a reshape, which does not pin its operand's strides.
Outcome RelaxView(Rewriter& rewriter, NodeId view) {
  const Graph& graph = rewriter.graph();
  // Were our strides ever wrong, a view would raise, but a reshape would lose the write.
  if (rewriter.facts().storage().IsWrittenAfter(graph.result(view), view)) return {};
  const Arg reshaped = rewriter.Emit("reshape", rewriter.ArgumentsOf(view));
  if (rewriter.tensor(reshaped) != graph.type(graph.result(view))) return {};
  rewriter.ReplaceNode(view, reshaped);
  return Applied(kViewAsReshape);
}

// A tuple in which some results are None, and so have nothing to stand in for them.
void ExpandWithGaps(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const Op& op = *graph[id].call->op;
  const Args args = rewriter.ArgumentsOf(id);
  const Args results = op.normal_form(rewriter, {op, args, rewriter, graph[id].mode}).items();
  for (uint32_t i = 0; i < results.size(); ++i) {
    if (!results[i].is_none()) {
      rewriter.ReplaceUses(graph.result(id, i), results[i]);
    } else if (graph.has_uses(graph.result(id, i))) {
      GiveUp("a result that is None is used");
    }
  }
  rewriter.Remove(id);
}

Outcome TakeNormalForm(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const Node& node = graph[id];
  if (node.call == nullptr) {
    if (!rewriter.ops().Knows(*node.syntax)) return {};
    return Missed(kUnknownArguments, "no form of {} that we know takes these arguments",
                  node.syntax->target);
  }
  if (OpName(graph, id) == "view" && !node.has_recorded_types &&
      rewriter.context().module().stage == Stage::kPreGrad) {
    return RelaxView(rewriter, id);
  }
  // A query for a size has no form of its own: its users take the size as an expression.
  const auto is_int = [&](ValueId value) { return graph.type(value).kind == Type::Kind::kInt; };
  if (!node.call->op->normal_form || std::ranges::any_of(graph.results(id), is_int)) return {};
  const auto is_none = [&](ValueId value) { return graph.type(value).kind == Type::Kind::kNone; };
  if (node.returns_tuple && std::ranges::any_of(graph.results(id), is_none)) {
    ExpandWithGaps(rewriter, id);
  } else {
    rewriter.ExpandNode(id, node.call->op->normal_form);
  }
  return Applied(kNormalForm);
}

Outcome Respell(Rewriter& rewriter, NodeId id) {
  const Call* call = rewriter.graph()[id].call;
  if (call == nullptr || !call->op->is_overload() || !rewriter.Respell(id)) return {};
  return Applied("spelling");
}

void Normalize(PassContext& context) {
  ForEachCall({TakeNormalForm, Respell})(context);
  // The calls that spell out one whose operands are unreliable are unreliable too.
  for (Unit& unit : context.units()) {
    const Graph& graph = unit.graph;
    const auto was_unreliable = [&](uint32_t index) {
      return graph.is_erased({index}) && graph[NodeId{index}].has_recorded_types;
    };
    if (std::ranges::any_of(std::views::iota(0U, graph.id_limit()), was_unreliable))
      MarkUnreliableTypes(unit.graph);
  }
}

}  // namespace

bool IsNormalizingRule(const Cause& cause) {
  return cause.pass == "normalize" && (cause.rule == kNormalForm || cause.rule == kViewAsReshape);
}

Pass MakeNormalize() {
  return {.name = "normalize",
          .summary = "Gives each call one spelling: an ATen overload with non-negative axes",
          .reasons = {kUnknownArguments},
          .run = Normalize,
          .kind = Pass::Kind::kNormalizing};
}

}  // namespace graphopt
