#include "passes/budget/early_matmuls.h"

#include "analysis/node_call.h"
#include "passes/algebra/fuse_bias.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

Outcome Respell(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  if (graph.num_operands(id) != 2 || NodeCall(graph, id)["alpha"] != Arg(1)) return {};
  for (const uint32_t side : {0, 1}) {
    const ValueId product = graph.operand(id, side), addend = graph.operand(id, 1 - side);
    const NodeId matmul = graph.producer(product);
    if (OpName(graph, matmul) != "mm" || !WaitingHoldsMore(graph, matmul, addend)) continue;
    const Args args = rewriter.ArgumentsOf(id);
    rewriter.ReplaceNode(id, rewriter.Emit("sub.Tensor", {args[0], args[1], -1}));
    return Applied("early-matmul", "the sum stays apart from its matmul, whose factors are large");
  }
  return {};
}

}  // namespace

void KeepMatmulsEarly(PassContext& context) {
  Rewriter rewriter(context, context.units()[1]);
  rewriter.Sweep([&](NodeId id) {
    if (OpName(rewriter.graph(), id) == "add.Tensor")
      rewriter.Try(context.pass(), id, [&] { return Respell(rewriter, id); });
  });
}

}  // namespace graphopt
