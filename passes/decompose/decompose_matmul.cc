#include "passes/decompose/decompose_matmul.h"

#include <algorithm>

#include "pass/rewriter.h"

namespace graphopt {
namespace {

// Examples stand in for symbolic sizes here, since the rewrite is right at any size.
bool IsMemoryBound(const Type& left, const Type& right, const PassContext& context) {
  const int rank = left.rank();
  const std::array sizes = {left.shape[rank - 2], left.shape[rank - 1], right.shape[rank - 1]};
  if (std::ranges::count(sizes, Size(1)) > 0) return true;
  const auto is_small = [&](const Size& size) {
    return size.Estimate() <= static_cast<double>(context.option<int64_t>("max_small_size"));
  };
  return left.shape[0].Estimate() >= static_cast<double>(context.option<int64_t>("min_rows")) &&
         std::ranges::count_if(sizes, is_small) >= 2;
}

Arg MultiplyAndSum(Builder& builder, const Arg& left, const Arg& right, DType accumulator) {
  const int rank = builder.tensor(left).rank();
  // Widening one operand widens the product.
  const Arg wide = builder.Cast(left, accumulator);
  if (builder.tensor(left).shape[rank - 1] == 1) return builder.Emit("mul.Tensor", {wide, right});
  const Arg rows = builder.Emit("unsqueeze", {wide, rank});
  const Arg columns = rank == 2 ? right : builder.Emit("unsqueeze", {right, 1});
  const Arg products = builder.Emit("mul.Tensor", {rows, columns});
  // Without a dtype, a sum would widen integers.
  return builder.Emit("sum.dim_IntList", {products, Arg::List({rank - 1}), false,
                                          IsFloat(accumulator) ? Arg() : Arg(accumulator)});
}

Outcome Decompose(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const std::string_view name = OpName(graph, id);
  const bool adds = name == "addmm" || name == "baddbmm";
  if (!adds && name != "mm" && name != "bmm") return {};
  const Args args = rewriter.ArgumentsOf(id);
  const Invocation call(*graph[id].call->op, args, rewriter, graph[id].mode);
  const Arg &left = args[adds ? 1 : 0], &right = args[adds ? 2 : 1];
  if (!IsMemoryBound(rewriter.tensor(left), rewriter.tensor(right), rewriter.context())) return {};

  const DType dtype = rewriter.tensor(left).dtype;
  if (call.mode().autocast)
    return Missed("autocast", "autocast would not cast a multiply and a sum");
  // A coefficient of zero makes the product ignore NaN, yet still give a gradient.
  if (adds && (call.number("alpha") == 0 ||
               (call.number("beta") == 0 && call.tensor("self").requires_grad))) {
    return Missed("zero-coefficient", "an operand is multiplied by zero");
  }
  Arg result = MultiplyAndSum(rewriter, left, right,
                              IsFloat(dtype) && ByteWidth(dtype) < 4 ? DType::kFloat32 : dtype);
  if (adds && call.number("alpha") != 1)
    result = rewriter.Emit("mul.Tensor", {result, call["alpha"]});
  if (adds && call.number("beta") != 0)
    result = rewriter.Emit("add.Tensor", {result, call["self"], call["beta"]});
  rewriter.ReplaceWithFresh(graph.result(id), rewriter.Cast(result, dtype));
  if (rewriter.context().option<bool>("assume_fusion")) return Applied("memory-bound");
  return rewriter.RefuseIfUnprofitable().value_or(Applied("memory-bound"));
}

}  // namespace

Pass MakeDecomposeMatmul() {
  return {.name = "decompose_matmul",
          .summary = "Turns memory-bound mm, bmm, addmm and baddbmm into multiply and sum",
          .numerics = Numerics::kReassociating,
          // The thresholds are Inductor's.
          .options = {{"min_rows", int64_t{10240},
                       "The rows, or the batch, from which a product is tall"},
                      {"max_small_size", int64_t{31}, "A tall product needs two sizes no larger"},
                      {"assume_fusion", false,
                       "A code generator will fuse the result, so it always pays"}},
          .run = ForEachCall({Decompose}),
          .needs_normal_form = true};
}

}  // namespace graphopt
