// Removes calls that return their operand's values: a cast to the same dtype, a dropout that is
// off, a reshape to the same shape, a clone.
//
// Legal:    nobody can tell the result from the operand, by a write, its strides, its gradient or,
//           at an output, its identity.
// Pays:     always.
// Numerics: bit-exact.
#include "analysis/shared_gradients.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kIdentityObservable{
    "identity-observable",
    "A view is returned or passed to an unknown op, so it stays a tensor of its own.",
    "Pass or return the tensor itself, and not this view of it."};

// Whether the gradient would pass a view or a concat on its way to the source's input.
bool WouldGetAView(const Graph& graph, ValueId source, ValueId result) {
  for (const Graph::UseId use : graph.uses(result)) {
    const NodeId user = graph[use].user;
    if (ViewedOperand(graph, user) || Is(graph, user, Trait::kConcat)) return true;
  }
  return graph[graph.producer(source)].is_call();
}

Outcome RemoveNoOp(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const Node& node = graph[id];
  if (node.call == nullptr || !node.call->op->is_no_op || graph.num_results(id) != 1) return {};
  if (node.has_recorded_types) return {};
  const ValueId result = graph.result(id);
  if (!graph.type(result).is_tensor() || !node.call->op->is_no_op(NodeCall(graph, id))) return {};

  const ValueId source = graph.operand(id, 0);
  // A folded copy takes no time, and its layout may save some.
  if (rewriter.context().backend().Folds(rewriter.facts(), id) &&
      !SameStrides(graph.type(result), graph.type(source)))
    return {};
  if (!node.mode.grad && graph.type(source).requires_grad) {
    return Missed(kStopsGradient,
                  "not removed: it runs under no_grad, on a tensor that requires a gradient");
  }
  Storage& storage = rewriter.facts().storage();
  if (node.call->op->differentiable_results == 0 && storage.IsWrittenAfter(result, id)) {
    return Missed(kStopsGradient, "not removed: its operand may gain a gradient, being {}",
                  rewriter.blame().Write(result));
  }
  if (EffectsOf(graph, id).aliases.empty()) {
    if (!GetsGradientOf(graph, source, id) && WouldGetAView(graph, source, result) &&
        MayBecomeInputsGradient(graph, rewriter.facts().gradient_paths(), source, id))
      return Missed(kAliasObservable, "not removed: it gives an input a gradient of its own");
    if (!storage.CanShare(result, source)) {
      return Missed(kCopyObservable, "the copy stays: {}",
                    rewriter.blame().Sharing(result, source));
    }
  } else if (storage.IsExposed(result) || storage.IsReturned(result)) {
    return Missed(kIdentityObservable, "not removed: {} holds it as a tensor of its own",
                  storage.IsReturned(result) ? "the caller" : "an unknown op");
  }
  rewriter.ReplaceNode(id, ToArg(source));
  return Applied("no-op");
}

}  // namespace

Pass MakeRemoveNoOps() {
  return {.name = "remove_no_ops",
          .summary = "Removes casts, copies, views and dropouts that change nothing",
          .reasons = {kIdentityObservable},
          .run = ForEachCall({RemoveNoOp}),
          .kind = Pass::Kind::kRemovingNoOps,
          .removes_calls = true};
}

}  // namespace graphopt
