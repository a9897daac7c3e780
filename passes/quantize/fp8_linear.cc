#include "passes/quantize/fp8_linear.h"

#include "ops/entries/common/products.h"
#include "pass/rewriter.h"
#include "passes/quantize/fp8_codec.h"
#include "passes/quantize/selection.h"

namespace graphopt {
namespace {

constexpr int64_t kAlignment = 16;  // What `_scaled_mm` demands on a GPU.
// The one dtype of result that every release of PyTorch gives for row scales on a GPU. Its rounding
// is a thirtieth of that of the factors.
constexpr DType kProductDType = DType::kBFloat16;

Outcome CheckLegal(const Rewriter& rewriter, const Invocation& call, const Type& result) {
  const Type& weight = call.tensor("weight");
  if (result.requires_grad)
    return Missed("needs-gradient", "its result requires a gradient, which FP8 would not pass");
  for (const Size& size : weight.shape) {
    if (ExactDiv(size, kAlignment)) continue;
    return Missed("unaligned", "the size {} of {} is not known to be a multiple of {}", size,
                  ToString(weight), kAlignment);
  }
  if (call.has("bias") && rewriter.tensor(call["bias"]).rank() > 1) GiveUp("the bias has rows");
  return {};
}

// FP8 speeds up the two flops that each row spends on an element of the weight. Casting that
// element reads it and writes a byte.
Outcome CheckRows(Rewriter& rewriter, const Invocation& call, DType dtype) {
  const PassContext& context = rewriter.context();
  const NodeId maker = rewriter.graph().producer(ToValue(call["weight"]));
  if (context.ignores_cost() || (context.folds() && rewriter.facts().steadiness()[maker]))
    return {};
  const Type &input = call.tensor("input"), &weight = call.tensor("weight");
  const double rows = input.numel().Estimate() / weight.shape[1].Estimate();
  const auto seconds_in = [&](DType factors) {
    return 2 / FlopsPerSecond(context.target(), factors, context.runtime().allows_tf32);
  };
  const double needed = (ByteWidth(weight.dtype) + 1) / context.target().memory_bytes_per_second /
                        (seconds_in(dtype) - seconds_in(DType::kFloat8E4M3Fn));
  if (rows >= needed) return {};
  return Missed("unprofitable",
                "the weight would be cast at every call, which pays from {:.0f} rows, not at "
                "{:.0f}",
                needed, rows);
}

Term EmitProduct(Rewriter& rewriter, const Invocation& call, DType dtype) {
  const Fp8Codec codec{.format = DType::kFloat8E4M3Fn,
                       .scaling = Scaling::kRow,
                       .uses_kernels = !rewriter.context().runtime().fuses};
  const Args x = codec.EncodeFactor({rewriter, MergeRows(rewriter, call["input"])});
  const Args w = codec.EncodeFactor({rewriter, call["weight"]});
  const Arg bias = call.has("bias") ? rewriter.Cast(call["bias"], dtype) : Arg();
  const bool fuses_bias = call.has("bias") && dtype == kProductDType &&
                          rewriter.tensor(bias).shape == Shape{call.tensor("weight").shape[0]} &&
                          rewriter.tensor(bias).is_contiguous();
  const Term columns = Term(rewriter, w[0]).Transposed();
  const Term column_scales = Term(rewriter, w[1]).Reshape({1, call.tensor("weight").shape[0]});
  const Term product = Term(rewriter, x[0])
                           .Call("_scaled_mm", columns, x[1], column_scales,
                                 fuses_bias ? bias : Arg(), /*scale_result=*/Arg(), kProductDType)
                           .Cast(dtype);
  return bias.is_none() || fuses_bias ? product : product + bias;
}

Outcome MultiplyInFp8(const Selection& selection, Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  if (OpName(graph, id) != "linear") return {};
  const Args args = rewriter.ArgumentsOf(id);
  const Invocation call(*graph[id].call->op, args, rewriter, graph[id].mode);
  const Type &weight = call.tensor("weight"), &result = rewriter.tensor(ToArg(graph.result(id)));
  if (weight.rank() != 2 || !IsQuantizable(weight.dtype) ||
      !IsQuantizable(call.tensor("input").dtype)) {
    return {};
  }
  if (const auto lack = Lacking(rewriter.context().target(), &Target::multiplies_fp8))
    return Missed("target-lacks", "{}", *lack);
  for (const Outcome& refusal :
       {selection.CheckModules({graph[id].label.location}), selection.CheckSize(weight),
        CheckLegal(rewriter, call, result), CheckRows(rewriter, call, result.dtype)}) {
    if (!refusal.code.empty()) return refusal;
  }
  rewriter.ReplaceWithFresh(graph.result(id),
                            EmitProduct(rewriter, call, result.dtype).Reshape(result.shape));
  // On a GPU, each step of a cast is a launch unless a code generator fuses them.
  if (result.device != "cpu" && !rewriter.context().runtime().fuses) {
    if (std::optional<Outcome> refusal = rewriter.RefuseIfUnprofitable()) {
      refusal->message += "; the backend 'graphopt' would fuse the cast";
      return *std::move(refusal);
    }
  }
  return Applied("fp8", fmt::format("{} is multiplied as float8_e4m3fn", ToString(weight)));
}

void MultiplyLinearsInFp8(PassContext& context) {
  const Selection selection(context);
  selection.WarnOfUnmatchedPatterns();
  ForEachCall({std::bind_front(MultiplyInFp8, std::cref(selection))})(context);
}

}  // namespace

Pass MakeFp8Linear() {
  return {.name = "fp8_linear",
          .summary = "Multiplies large linears in FP8, for inference",
          .stages = {Stage::kPreGrad},
          .numerics = Numerics::kLossy,
          .options = SelectionOptions("weights", /*size_in_mb=*/2),
          .run = MultiplyLinearsInFp8,
          .is_opt_in = true,
          .needs_normal_form = true};
}

}  // namespace graphopt
