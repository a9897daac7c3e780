#include "passes/cleanup/remove_no_ops.h"

#include "pass/rewriter.h"

namespace graphopt {
namespace {

Outcome RemoveNoOp(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const Node& node = graph[id];
  if (node.call == nullptr || !node.call->op->is_no_op || graph.num_results(id) != 1) return {};
  if (node.has_recorded_types) return {};
  const ValueId result = graph.result(id);
  if (!graph.type(result).is_tensor() || !node.call->op->is_no_op(NodeCall(graph, id))) return {};

  const ValueId source = graph.operand(id, 0);
  if (!node.mode.grad && graph.type(source).requires_grad) {
    return Missed("stops-gradient", "it runs under no_grad, on a tensor that requires a gradient");
  }
  Storage& storage = rewriter.facts().storage();
  if (node.call->op->differentiable_results == 0 && storage.IsWrittenAfter(result, id)) {
    return Missed("stops-gradient", "a later write may give its operand a gradient");
  }
  if (EffectsOf(graph, id).aliases.empty()) {
    if (!storage.CanShare(result, source)) {
      return Missed("copy-observable", "the copy is returned, or one side is written later");
    }
    if (storage.IsExternal(source) && rewriter.facts().gradient_paths().is_differentiable()) {
      return Missed("copy-observable",
                    "autograd may save it, and the caller then write to the input");
    }
  } else if (storage.IsExposed(result) || storage.IsReturned(result)) {
    return Missed("identity-observable",
                  "an unknown op or the caller holds it as a tensor of its own");
  }
  rewriter.ReplaceNode(id, ToArg(source));
  return Applied("no-op");
}

}  // namespace

Pass MakeRemoveNoOps() {
  return {.name = "remove_no_ops",
          .summary = "Removes casts, copies, views and dropouts that change nothing",
          .run = ForEachCall({RemoveNoOp})};
}

}  // namespace graphopt
