// The common losses. PyTorch's fused kernels are good, so these are broken up only for training.
#include <array>

#include "ops/entries/common/definitions.h"
#include "ops/entries/entries.h"
#include "ops/entries/nll_kernels.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// In the order of ATen's numbers for them.
constexpr auto kReductions = std::to_array<std::string_view>({"none", "mean", "sum"});

int64_t ReductionNumber(const Invocation& call) {
  for (int64_t i = 0; i < std::ssize(kReductions); ++i) {
    if (call["reduction"] == Arg(i) || call["reduction"] == Arg(std::string(kReductions[i])))
      return i;
  }
  Fail("the reduction must be 'none', 'mean' or 'sum'");
}

std::string_view ReductionOf(const Invocation& call) { return kReductions[ReductionNumber(call)]; }

Term Reduce(const Invocation& call, const Term& losses) {
  return ReductionOf(call) == "none" ? losses : losses.Call(ReductionOf(call));
}

// PyTorch computes these losses in place, in a tensor like one of the operands.
Term ReduceInPlaceOf(const Type& operand, const Invocation& call, const Term& losses) {
  if (ReductionOf(call) != "none" || losses.type().shape != operand.shape)
    return Reduce(call, losses);
  return WithDenseStrides(losses, PreservedStrides(operand));
}

Term Weighted(const Invocation& call, const Term& losses) {
  return call.has("weight") ? losses * call["weight"] : losses;
}

Term Difference(const Term& prediction, const Invocation& call) {
  if (call.has("weight")) GiveUp("it has weights");
  return prediction - call["target"];
}

Definition OfDifference(const char* measure) {
  return [measure](const Term& prediction, const Invocation& call) {
    return Reduce(call, Difference(prediction, call).Call(measure));
  };
}

// Quadratic up to a distance of `bend`, and from there on linear with a slope of one.
Term SmoothDistance(const Term& prediction, const Invocation& call, double bend) {
  if (!(bend >= 0)) Fail("its threshold is negative");
  const Term distance = Difference(prediction, call).Call("abs");
  if (!IsFloat(distance.type().dtype)) GiveUp("its operands are integers");
  if (bend == 0) return distance;
  return distance.Call("lt.Scalar", bend)
      .Call("where.self", distance * distance * (0.5 / bend), distance - bend / 2);
}

Term SmoothL1(const Term& prediction, const Invocation& call) {
  return Reduce(call, SmoothDistance(prediction, call, call.number("beta")));
}

Term Huber(const Term& prediction, const Invocation& call) {
  const double delta = call.number("delta");
  if (delta == 0) Fail("its threshold is zero");
  return ReduceInPlaceOf(call.input(), call, SmoothDistance(prediction, call, delta) * delta);
}

Term Divergence(const Term& log_prediction, const Invocation& call) {
  const Term target(log_prediction.builder(), call["target"]);
  const Term losses = call.flag("log_target")
                          ? target.Call("exp") * (target - log_prediction)
                          : target * target.Call("log").Where(target.Call("ne.Scalar", 0)) -
                                target * log_prediction;
  if (call["reduction"] != Arg("batchmean")) return Reduce(call, losses);
  const Shape& shape = log_prediction.type().shape;
  return losses.Call("sum") / (shape.empty() ? 1 : shape[0]);
}

Term BinaryTarget(const Term& prediction, const Invocation& call) {
  const Term target(prediction.builder(), call["target"]);
  if (!call.op().is_overload() && !AssumeEqualShapes(prediction.type().shape, target.type().shape))
    Fail("the target must have the input's shape, {}", ToString(prediction.type().shape));
  if (prediction.type().dtype != target.type().dtype) GiveUp("the target has another dtype");
  return target;
}

Term BinaryCrossEntropyOfLogits(const Term& logits, const Invocation& call) {
  const Term target = BinaryTarget(logits, call);
  Term positive = (-logits).Call("softplus") * target;
  if (call.has("pos_weight")) positive = positive * call["pos_weight"];
  return ReduceInPlaceOf(call.tensor("target"), call,
                         Weighted(call, positive + logits.Call("softplus") * (1 - target)));
}

Term BinaryCrossEntropy(const Term& chance, const Invocation& call) {
  const Term target = BinaryTarget(chance, call);
  if (!call.op().is_overload())
    return chance.Call("binary_cross_entropy", target, call["weight"], ReductionNumber(call));
  if (target.type().rank() != chance.type().rank()) GiveUp("the target has another rank");
  constexpr double kLowestLog = -100;
  const Term losses = (target - 1) * (-chance).Call("log1p").Call("clamp", kLowestLog) -
                      target * chance.Call("log").Call("clamp", kLowestLog);
  return ReduceInPlaceOf(call.input(), call, Weighted(call, losses).Cast(chance.type().dtype));
}

// The gradient of each element's loss.
Term ElementGradient(const Term& grad, const Invocation& call) {
  return Weighted(call, ReductionOf(call) == "mean" ? grad / call.tensor("self").numel() : grad);
}

// Unlike the definition's own, it is finite at chances of 0 and 1.
Term ChanceGradient(const Term& grad, const Invocation& call) {
  const Term chance = AtLeastFloat32({grad.builder(), call["self"]});
  return ElementGradient(AtLeastFloat32(grad), call) * (chance - call["target"]) /
         (chance * (1 - chance)).Call("clamp", 1e-12);
}

Type ChanceGradientType(const Invocation& call) {
  const Type& chance = call.tensor("self");
  for (const char* name : {"grad_output", "target", "weight"}) {
    if (call.has(name) && Broadcast(chance.shape, call.tensor(name).shape) != chance.shape)
      GiveUp("'{}' may not broadcast to the input", name);
  }
  if (call.tensor("target").shape != chance.shape) GiveUp("the target may have another shape");
  Type gradient = call.Fresh(chance.dtype, chance.shape);
  gradient.strides = PreservedStrides(chance);
  return gradient;
}

Arg TargetGradient(const Pullback& p) {
  return ElementGradient(p.grad(), p) * ((1 - p["self"]) / p["self"]).Call("log");
}

int ClassAxis(const Term& scores) { return scores.type().rank() > 1 ? 1 : 0; }

// Of each sample, over all its classes.
Term WeightedSum(const Invocation& call, Term terms) {
  const int axis = ClassAxis(terms);
  if (call.has("weight"))
    terms = terms * Along({terms.builder(), call["weight"]}, axis, terms.type().rank());
  return terms.Call("sum.dim_IntList", Arg::List({axis}));
}

Term PickClasses(const Term& log_probabilities, const Invocation& call) {
  const Term target(log_probabilities.builder(), call["target"]);
  if (target.type().dtype != DType::kInt64) GiveUp("the target is not of class indices");
  const int axis = ClassAxis(log_probabilities);
  const Term counts = target.Call("ne.Scalar", call["ignore_index"]),
             classes = target.Where(counts);
  Term weights = counts.Cast(log_probabilities.type().dtype);
  if (call.has("weight"))
    weights =
        weights * Term(target.builder(), call["weight"]).Call("index.Tensor", Arg::List({classes}));
  Term picked = log_probabilities.Call("gather", axis, classes.Call("unsqueeze", axis))
                    .Reshape(target.type().shape) *
                weights;
  if (call.flag("label_smoothing")) {
    const double smoothing = call.number("label_smoothing");
    picked = picked * (1 - smoothing) + WeightedSum(call, log_probabilities) * smoothing /
                                            log_probabilities.type().shape[axis];
  }
  const Term losses = (-picked).Where(counts);
  return ReductionOf(call) == "mean" ? losses.Call("sum") / weights.Call("sum")
                                     : Reduce(call, losses);
}

Term CrossEntropy(const Term& logits, const Invocation& call) {
  const double smoothing = call.number("label_smoothing");
  if (!(smoothing >= 0 && smoothing <= 1)) GiveUp("the smoothing is not between 0 and 1");
  if (logits.type().rank() == 0) GiveUp("the input has no axis for the classes");
  const int axis = ClassAxis(logits);
  if (logits.type().shape[axis] == 0) GiveUp("it has no classes");
  const Term log_probabilities = logits.Call("log_softmax.int", axis);
  Term target(logits.builder(), call["target"]);
  if (!IsFloat(target.type().dtype) || target.type().shape != logits.type().shape)
    return PickClasses(log_probabilities, call);
  if (smoothing > 0) {
    target = target * (1 - smoothing) +
             target.Call("new_full", Arg::List({}), smoothing) / target.type().shape[axis];
  }
  return Reduce(call, -WeightedSum(call, log_probabilities * target));
}

// `aten` and `python` are the rest of each spelling, after its two tensors. Returns the ATen op.
Op& AddLoss(OpTable& table, const Definition& form, std::string_view name, std::string_view aten,
            std::string_view function, std::string_view python) {
  const auto add = [&](const std::string& schema) -> Op& {
    Op& op = Define(table, schema, [form](const Term& prediction, const Invocation& call) {
      if (call.has("size_average") || call.has("reduce")) GiveUp("it has a deprecated argument");
      return form(prediction, call);
    });
    if (op.schema.Find("ignore_index") >= 0 || name == "binary_cross_entropy")
      op.Is(Trait::kChecksData);
    return op.Strides(StrideUse::kPropagated).UnderAutocast(Autocast::kFloat32);
  };
  Op& op = add(fmt::format("aten.{}(Tensor self, Tensor target, {}) -> Tensor", name, aten));
  add(fmt::format("torch.nn.functional.{}(Tensor input, Tensor target, {}) -> Tensor", function,
                  python));
  return op;
}

}  // namespace

void AddLossOps(OpTable& table) {
  AddNllKernelOps(table);
  const std::string reduction = "Any size_average=None, Any reduce=None, str reduction='mean'";
  const std::string weighted = reduction + ", Tensor? weight=None";
  AddLoss(table, OfDifference("square"), "mse_loss", "int reduction=1", "mse_loss", weighted);
  AddLoss(table, OfDifference("abs"), "l1_loss", "int reduction=1", "l1_loss", weighted);
  AddLoss(table, SmoothL1, "smooth_l1_loss", "int reduction=1, float beta=1.0", "smooth_l1_loss",
          reduction + ", float beta=1.0");
  AddLoss(table, Huber, "huber_loss", "int reduction=1, float delta=1.0", "huber_loss",
          "str reduction='mean', float delta=1.0, Tensor? weight=None");
  AddLoss(table, Divergence, "kl_div", "int reduction=1, *, bool log_target=False", "kl_div",
          reduction + ", bool log_target=False");

  AddLoss(table, BinaryCrossEntropy, "binary_cross_entropy", "Tensor? weight=None, int reduction=1",
          "binary_cross_entropy", "Tensor? weight=None, " + reduction)
      .Derived("self",
               [](const Pullback& p) { return ChanceGradient(p.grad(), p).Cast(p.input().dtype); })
      .Derived("target", TargetGradient);
  Define(table,
         "aten.binary_cross_entropy_backward(Tensor grad_output, Tensor self, Tensor target, "
         "Tensor? weight=None, int reduction=1) -> Tensor",
         ChanceGradientType, ChanceGradient);
  constexpr std::string_view kLogits = "binary_cross_entropy_with_logits";
  AddLoss(table, BinaryCrossEntropyOfLogits, kLogits,
          "Tensor? weight=None, Tensor? pos_weight=None, int reduction=1", kLogits,
          fmt::format("Tensor? weight=None, {}, Tensor? pos_weight=None", reduction));

  const std::string aten = "Tensor? weight=None, int reduction=1, SymInt ignore_index=-100";
  const std::string python =
      "Tensor? weight=None, Any size_average=None, int ignore_index=-100, Any reduce=None, str "
      "reduction='mean'";
  AddLoss(table, PickClasses, "nll_loss_nd", aten, "nll_loss", python);
  const std::string smoothing = ", float label_smoothing=0.0";
  AddLoss(table, CrossEntropy, "cross_entropy_loss", aten + smoothing, "cross_entropy",
          python + smoothing);
}

}  // namespace graphopt
