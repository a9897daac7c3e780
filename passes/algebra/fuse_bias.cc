// Adds a bias inside the matmul that it follows.
//
//   before:  h = mm(x, w)        after:  y = addmm(b, x, w)
//            y = add(h, b)
//
// Legal:    nothing else reads the matmul, and the bias neither widens nor promotes it.
// Pays:     on stock kernels, by a call and an allocation. A code generator fuses the addition.
// Numerics: reassociating.
#include "passes/algebra/fuse_bias.h"

#include "analysis/node_call.h"
#include "rewrite/rewriter.h"

namespace graphopt {

bool WaitingHoldsMore(const Graph& graph, NodeId matmul, ValueId addend) {
  return graph.Precedes(matmul, graph.producer(addend)) &&
         std::ranges::any_of(graph.operands(matmul), [&](ValueId operand) {
           return graph.type(operand).bytes() > graph.type(graph.result(matmul)).bytes();
         });
}

namespace {

Outcome FuseBias(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  if (OpName(graph, id) != "add.Tensor" || graph.num_operands(id) != 2 ||
      graph[id].has_recorded_types || graph[id].mode.autocast ||
      NodeCall(graph, id)["alpha"] != Arg(1) ||
      rewriter.context().backend().behaviour.fuses_pointwise)
    return {};
  const Type& result = graph.type(graph.result(id));
  const bool is_after_autograd = rewriter.context().module().stage != Stage::kPreGrad;
  for (const uint32_t side : {0, 1}) {
    const NodeId matmul = graph.producer(graph.operand(id, side));
    const ValueId bias = graph.operand(id, 1 - side);
    const MatmulForm* form = MatmulFormOf(graph, matmul);
    if (form == nullptr || form->transposes_right || graph.num_operands(matmul) != 2 ||
        graph.num_uses(matmul) != 1 || graph[matmul].has_recorded_types)
      continue;
    const Type &left = graph.type(graph.operand(matmul, 0)),
               &right = graph.type(graph.operand(matmul, 1));
    const bool is_batch = left.rank() == 3 && right.rank() == 3 && left.shape[0] == right.shape[0];
    const bool is_plain =
        (is_batch || (left.rank() == 2 && right.rank() == 2)) && IsFloat(result.dtype);
    if (!is_plain || graph.type(graph.result(matmul)).shape != result.shape ||
        left.dtype != result.dtype || graph.type(bias).dtype != result.dtype ||
        graph.type(bias).device != result.device || !graph.type(bias).is_tensor() ||
        (is_after_autograd && WaitingHoldsMore(graph, matmul, bias)))
      continue;
    rewriter.RelyOn(matmul);
    const Args args = rewriter.ArgumentsOf(matmul);
    rewriter.Replace(graph.result(id), rewriter.Emit(is_batch ? "baddbmm" : "addmm",
                                                     {ToArg(bias), args[0], args[1]}));
    return rewriter.RefuseIfUnprofitable().value_or(Applied("bias"));
  }
  return {};
}

}  // namespace

Pass MakeFuseBias() {
  return {.name = "fuse_bias",
          .summary = "Turns a matmul and the addition that follows it into one call",
          .numerics = Numerics::kReassociating,
          .run = ForEachCall({FuseBias}),
          .needs_normal_form = true};
}

}  // namespace graphopt
