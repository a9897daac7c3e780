// The two kernels that autograd records for nll_loss and cross_entropy.
#include "ops/entries/nll_kernels.h"

#include "ops/entries/common/optional_tensors.h"

namespace graphopt {
namespace {

enum Reduction : uint8_t { kNone, kMean, kSum };

// For each row: whether it counts, its class as a column of indices, and that class's weight.
struct Targets {
  Term counts, classes, weights;
};

Targets ReadTargets(Builder& builder, const Invocation& call) {
  const Term target(builder, call["target"]);
  const Type& scores = call.tensor("self");
  if (scores.rank() != 2 || target.type().rank() != 1 || target.type().dtype != DType::kInt64)
    GiveUp("it takes no matrix with a class for each row");
  CheckShape(call, "target", {scores.shape[0]});
  CheckShape(call, "weight", {scores.shape[1]});
  const Term counts = target.Call("ne.Scalar", call["ignore_index"]);
  const Term classes = target.Where(counts);
  const Term weights =
      call.has("weight")
          ? Term(builder, call["weight"]).Call("index_select", 0, classes).Where(counts)
          : counts.Cast(scores.dtype);
  return {counts, classes.Call("unsqueeze", 1), weights};
}

Arg Losses(Builder& builder, const Invocation& call) {
  const auto [counts, classes, weights] = ReadTargets(builder, call);
  const Term picked =
      Term(builder, call["self"]).Call("gather", 1, classes).Reshape(counts.type().shape);
  const Term losses = (-picked * weights).Where(counts);
  const int64_t reduction = call.integer("reduction");
  if (reduction == kNone) return Arg::List({losses, losses.Call("new_zeros", Arg::List({}))});
  const Term sum = losses.Call("sum"), total_weight = weights.Call("sum");
  return Arg::List({reduction == kMean ? sum / total_weight : sum, total_weight});
}

Arg ScoreGradients(Builder& builder, const Invocation& call) {
  const auto [counts, classes, weights] = ReadTargets(builder, call);
  Term grad(builder, call["grad_output"]);
  if (call.integer("reduction") == kMean) grad = grad / call["total_weight"];
  return ZerosLike(builder, call.tensor("self"))
      .Call("scatter.src", 1, classes, (-grad * weights).Where(counts).Call("unsqueeze", 1));
}

}  // namespace

void AddNllKernelOps(OpTable& table) {
  table
      .Add(
          "aten.nll_loss_forward(Tensor self, Tensor target, Tensor? weight, int reduction, "
          "SymInt ignore_index) -> (Tensor, Tensor)")
      .Strides(StrideUse::kIgnored)
      .Is(Trait::kChecksData, Trait::kGathers)
      .Differentiable(1, {"self"})
      .TrainedAs(Losses);
  table
      .Add(
          "aten.nll_loss_backward(Tensor grad_output, Tensor self, Tensor target, Tensor? weight, "
          "int reduction, SymInt ignore_index, Tensor total_weight) -> Tensor")
      .Strides(StrideUse::kIgnored)
      .TrainedAs(ScoreGradients);
}

}  // namespace graphopt
