// The common losses. PyTorch's fused kernels are good, so these are broken up only for training.
#include <array>

#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// In the order of ATen's numbers for them.
constexpr auto kReductions = std::to_array<std::string_view>({"none", "mean", "sum"});

std::string_view ReductionOf(const Invocation& call) {
  for (int64_t i = 0; i < std::ssize(kReductions); ++i) {
    if (call["reduction"] == Arg(i) || call["reduction"] == Arg(std::string(kReductions[i])))
      return kReductions[i];
  }
  Fail("the reduction must be 'none', 'mean' or 'sum'");
}

Term Reduce(const Invocation& call, const Term& losses) {
  return ReductionOf(call) == "none" ? losses : losses.Call(ReductionOf(call));
}

Term Prediction(Builder& builder, const Invocation& call) { return {builder, call.args().front()}; }

Expansion OfDifference(const char* measure) {
  return [measure](Builder& builder, const Invocation& call) {
    if (call.has("weight")) GiveUp("it has weights");
    return Reduce(call, (Prediction(builder, call) - call["target"]).Call(measure));
  };
}

Arg BinaryCrossEntropy(Builder& builder, const Invocation& call) {
  const Term logits = Prediction(builder, call), target(builder, call["target"]);
  if (!call.op().is_overload() && !AssumeEqualShapes(logits.type().shape, target.type().shape))
    Fail("the target must have the input's shape, {}", ToString(logits.type().shape));
  if (logits.type().dtype != target.type().dtype) GiveUp("the target has another dtype");
  Term positive = (-logits).Call("softplus") * target;
  if (call.has("pos_weight")) positive = positive * call["pos_weight"];
  const Term losses = positive + logits.Call("softplus") * (1 - target);
  return Reduce(call, call.has("weight") ? losses * call["weight"] : losses);
}

int ClassAxis(const Term& scores) { return scores.type().rank() > 1 ? 1 : 0; }

Arg PickClasses(const Invocation& call, const Term& log_probabilities) {
  const Term target(log_probabilities.builder(), call["target"]);
  if (target.type().dtype != DType::kInt64) GiveUp("the target is not of class indices");
  const int axis = ClassAxis(log_probabilities);
  const Term counts = target.Call("ne.Scalar", call["ignore_index"]),
             classes = target.Where(counts);
  Term weights = counts.Cast(log_probabilities.type().dtype);
  if (call.has("weight"))
    weights =
        weights * Term(target.builder(), call["weight"]).Call("index.Tensor", Arg::List({classes}));
  const Term picked = log_probabilities.Call("gather", axis, classes.Call("unsqueeze", axis))
                          .Reshape(target.type().shape);
  const Term losses = (-picked * weights).Where(counts);
  return ReductionOf(call) == "mean" ? losses.Call("sum") / weights.Call("sum")
                                     : Reduce(call, losses);
}

Arg NegativeLogLikelihood(Builder& builder, const Invocation& call) {
  return PickClasses(call, Prediction(builder, call));
}

Arg CrossEntropy(Builder& builder, const Invocation& call) {
  if (call.number("label_smoothing") != 0) GiveUp("it smooths its labels");
  const Term logits = Prediction(builder, call);
  return PickClasses(call, logits.Call("log_softmax.int", ClassAxis(logits)));
}

// `aten` and `python` are the rest of each spelling, after its two tensors.
void AddLoss(OpTable& table, const Expansion& form, std::string_view name, std::string_view aten,
             std::string_view function, std::string_view python) {
  for (const std::string& schema :
       {fmt::format("aten.{}(Tensor self, Tensor target, {}) -> Tensor", name, aten),
        fmt::format("torch.nn.functional.{}(Tensor input, Tensor target, {}) -> Tensor", function,
                    python)}) {
    Op& op = table.Add(schema)
                 .Strides(StrideUse::kPropagated)
                 .UnderAutocast(Autocast::kFloat32)
                 .TrainedAs([form](Builder& builder, const Invocation& call) {
                   if (call.has("size_average") || call.has("reduce"))
                     GiveUp("it has a deprecated argument");
                   return form(builder, call);
                 });
    if (op.schema.Find("ignore_index") >= 0) op.Is(Trait::kChecksData);
  }
}

}  // namespace

void AddLossOps(OpTable& table) {
  constexpr std::string_view kReduction =
      "Any size_average=None, Any reduce=None, str reduction='mean'";
  const std::string weighted = fmt::format("{}, Tensor? weight=None", kReduction);
  AddLoss(table, OfDifference("square"), "mse_loss", "int reduction=1", "mse_loss", weighted);
  AddLoss(table, OfDifference("abs"), "l1_loss", "int reduction=1", "l1_loss", weighted);
  constexpr std::string_view kLogits = "binary_cross_entropy_with_logits";
  AddLoss(table, BinaryCrossEntropy, kLogits,
          "Tensor? weight=None, Tensor? pos_weight=None, int reduction=1", kLogits,
          fmt::format("Tensor? weight=None, {}, Tensor? pos_weight=None", kReduction));

  const std::string aten = "Tensor? weight=None, int reduction=1, SymInt ignore_index=-100";
  const std::string python =
      "Tensor? weight=None, Any size_average=None, int ignore_index=-100, Any reduce=None, str "
      "reduction='mean'";
  AddLoss(table, NegativeLogLikelihood, "nll_loss_nd", aten, "nll_loss", python);
  const std::string smoothing = ", float label_smoothing=0.0";
  AddLoss(table, CrossEntropy, "cross_entropy_loss", aten + smoothing, "cross_entropy",
          python + smoothing);
}

}  // namespace graphopt
