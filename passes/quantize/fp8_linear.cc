// Multiplies the operands of a large linear in FP8, for inference.
//
//   before:  y = linear(x, w, b)      after:  xq, xs = quantize(x)
//                                             wq, ws = quantize(w)
//                                             y = _scaled_mm(xq, wq.T, xs, ws.T, b)
//
// Both are e4m3fn with a scale for each row, so no sample depends on another. The weight's cast is
// pure, and a host that folds does it once. Linears of one input share its cast after `cleanup`.
//
// Legal:    the target multiplies FP8, both of the weight's sizes are multiples of 16, and no
//           gradient passes. A row that holds an infinity comes out as NaN.
// Pays:     for a weight of `size_in_mb` or more. One that is cast at every call also needs enough
//           rows of input to make up for that. On a GPU without a code generator, the matmul
//           must also make up for the seven launches of the input's cast.
// Numerics: lossy.
#include "ops/entries/common/matmuls.h"
#include "passes/quantize/fp8_codec.h"
#include "passes/quantize/selection.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

constexpr Reason kNeedsGradient{"needs-gradient", "An FP8 matmul passes no gradient.",
                                "Run the model under torch.no_grad(), or freeze its weights."};
constexpr Reason kUnaligned{"unaligned", "An FP8 matmul needs sizes that are multiples of 16.",
                            "Pad the layer's features to a multiple of 16."};

constexpr int64_t kAlignment = 16;  // What `_scaled_mm` demands on a GPU.
// The one dtype of result that every release of PyTorch gives for row scales on a GPU. Its rounding
// is a thirtieth of that of the operands.
constexpr DType kResultDType = DType::kBFloat16;

Outcome CheckLegal(const Rewriter& rewriter, const Invocation& call, const Type& result) {
  const Type& weight = call.tensor("weight");
  if (result.requires_grad)
    return Missed(kNeedsGradient, "its result requires a gradient, which FP8 would not pass");
  for (const Size& size : weight.shape) {
    if (ExactDiv(size, kAlignment)) continue;
    return Missed(kUnaligned, "the size {} of {} is not known to be a multiple of {}", size,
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
  if (context.ignores_cost() || context.backend().Folds(rewriter.facts(), maker)) return {};
  const Type &input = call.tensor("input"), &weight = call.tensor("weight");
  const double rows = input.numel().Estimate() / weight.shape[1].Estimate();
  const auto seconds_in = [&](DType operands) {
    return 2 / FlopsPerSecond(context.target(), operands, context.backend().host.allows_tf32);
  };
  const double needed = (ByteWidth(weight.dtype) + 1) / context.target().memory_bytes_per_second /
                        (seconds_in(dtype) - seconds_in(DType::kFloat8E4M3Fn));
  if (rows >= needed) return {};
  return Missed(kUnprofitable,
                "the weight would be cast at every call, which pays from {:.0f} rows, not at "
                "{:.0f}",
                needed, rows);
}

Term EmitScaledMatmul(Rewriter& rewriter, const Invocation& call, DType dtype) {
  const Fp8Codec codec{.format = DType::kFloat8E4M3Fn,
                       .scaling = Scaling::kRow,
                       .uses_kernels = !rewriter.context().backend().behaviour.fuses_pointwise};
  const Args x = codec.EncodeOperand({rewriter, MergeRows(rewriter, call["input"])});
  const Args w = codec.EncodeOperand({rewriter, call["weight"]});
  const Arg bias = call.has("bias") ? rewriter.Cast(call["bias"], dtype) : Arg();
  const bool fuses_bias = call.has("bias") && dtype == kResultDType &&
                          rewriter.tensor(bias).shape == Shape{call.tensor("weight").shape[0]} &&
                          rewriter.tensor(bias).is_contiguous();
  const Term columns = Term(rewriter, w[0]).Transposed();
  const Term column_scales = Term(rewriter, w[1]).Reshape({1, call.tensor("weight").shape[0]});
  const Term matmul = Term(rewriter, x[0])
                          .Call("_scaled_mm", columns, x[1], column_scales,
                                fuses_bias ? bias : Arg(), /*scale_result=*/Arg(), kResultDType)
                          .Cast(dtype);
  return bias.is_none() || fuses_bias ? matmul : matmul + bias;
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
    return Missed(kTargetLacks, "{}", *lack);
  for (const Outcome& refusal :
       {selection.CheckModules({graph[id].label.location}), selection.CheckSize(weight),
        CheckLegal(rewriter, call, result), CheckRows(rewriter, call, result.dtype)}) {
    if (!refusal.code.empty()) return refusal;
  }
  rewriter.Replace(graph.result(id),
                   EmitScaledMatmul(rewriter, call, result.dtype).Reshape(result.shape));
  // On a GPU, each step of a cast is a launch unless a code generator fuses them.
  if (result.device != "cpu" && !rewriter.context().backend().behaviour.fuses_pointwise) {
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
          .reasons = {kNeedsGradient, kUnaligned},
          .run = MultiplyLinearsInFp8,
          .is_opt_in = true,
          .runs_once = true,
          .needs_normal_form = true};
}

}  // namespace graphopt
