// Activation functions, and the ops that autograd calls for their gradients.
#include <cmath>
#include <numbers>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

using enum Promotion;

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double Softplus(double x) { return Larger(x, 0) + std::log1p(std::exp(-std::abs(x))); }
double HardSigmoid(double x) { return Smaller(Larger(x + 3, 0), 6) / 6; }

// GELU is x times the normal distribution function, or times an approximation of it by tanh.
constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;
double NormalCdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }
double NormalPdf(double x) { return std::exp(-x * x / 2) * kGeluScale / 2; }
double TanhCdf(double x) { return Sigmoid(2 * kGeluScale * (x + kGeluCubic * x * x * x)); }
double TanhPdf(double x) {
  return 2 * TanhCdf(x) * (1 - TanhCdf(x)) * kGeluScale * (1 + 3 * kGeluCubic * x * x);
}

Arg HardSwishGradient(const Pullback& p) {
  const Term x = p["self"];
  const Term slope = x.Call("ge.Scalar", 3).Call("where.ScalarSelf", 1, x / 3 + 0.5);
  return p.grad() * x.Call("le.Scalar", -3).Call("where.ScalarSelf", 0, slope);
}

Arg MishGradient(const Pullback& p) {
  const Term x = p["self"], gate = x.Call("softplus").Call("tanh");
  return p.grad() * (gate + (x * x.Call("sigmoid")).Call("tanh_backward", gate));
}

// Spells `op` as in torch.nn.functional, where `options` stand between `input` and `inplace`, and
// adds its in-place variant.
Op& WithInPlace(OpTable& table, Op& op, std::string_view options = {}) {
  const std::string target = fmt::format("torch.nn.functional.{}", op.name);
  op.Spelled(target, fmt::format("Tensor input:self, {}{}bool inplace=False", options,
                                 options.empty() ? "" : ", "));
  table.AddInPlace(op).Spelled(target + "_");
  return op;
}

void AddRectifiers(OpTable& table) {
  WithInPlace(table, AddElementwise(table, "aten.relu(Tensor self) -> Tensor", kNumeric,
                                    [](double x) { return Larger(x, 0); }))
      .Is(Trait::kKeepsSign)
      .Derived("self",
               [](const Pullback& p) { return p.grad().Call("threshold_backward", p.result(), 0); })
      .Is(Trait::kSavesNoOperand)
      .ToleratesRounding({"self"});
  WithInPlace(
      table,
      AddElementwise(table, "aten.leaky_relu(Tensor self, Scalar negative_slope=0.01) -> Tensor",
                     kFloating, [](double x, double slope) { return x > 0 ? x : x * slope; }),
      "Scalar negative_slope=0.01")
      .Derived("self",
               [](const Pullback& p) {
                 return p.grad().Call("leaky_relu_backward", p["self"], p["negative_slope"], false);
               })
      .ToleratesRounding({"self"});
  WithInPlace(
      table,
      AddElementwise(table, "aten.threshold(Tensor self, Scalar threshold, Scalar value) -> Tensor",
                     kNumeric,
                     [](double x, double limit, double value) { return x <= limit ? value : x; }),
      "Scalar threshold, Scalar value")
      .Derived("self",
               [](const Pullback& p) {
                 return p.grad().Call("threshold_backward", p["self"], p["threshold"]);
               })
      .Spelled("torch.nn.functional._threshold",
               "Tensor input:self, Scalar threshold, Scalar value, bool inplace=False");
  WithInPlace(
      table,
      AddElementwise(
          table, "aten.hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1) -> Tensor",
          kNumeric, [](double x, double low, double high) { return Smaller(Larger(x, low), high); })
          .CheckedInPython([](const Invocation& call) {
            return !(call.number("min_val") > call.number("max_val"));
          }),
      "Scalar min_val=-1, Scalar max_val=1")
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("hardtanh_backward", p["self"], p["min_val"], p["max_val"]);
      });
  WithInPlace(table, AddElementwise(table, "aten.relu6(Tensor self) -> Tensor", kNumeric,
                                    [](double x) { return Smaller(Larger(x, 0), 6); }))
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return builder.Emit("hardtanh", {call["self"], 0, 6});
      });
  WithInPlace(table, AddElementwise(table, "aten.hardsigmoid(Tensor self) -> Tensor", kFloating,
                                    HardSigmoid))
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("hardtanh_backward", p["self"], -3, 3) / 6;
      });
  WithInPlace(table, AddElementwise(table, "aten.hardswish(Tensor self) -> Tensor", kFloating,
                                    [](double x) { return x * HardSigmoid(x); }))
      .Derived("self", HardSwishGradient);
}

void AddSmoothActivations(OpTable& table) {
  WithInPlace(
      table,
      AddElementwise(
          table,
          "aten.elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1) -> Tensor",
          kFloating,
          [](double x, double alpha, double scale, double input_scale) {
            return scale * (x > 0 ? x : alpha * std::expm1(x * input_scale));
          }),
      "Scalar alpha=1")
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("elu_backward", p["alpha"], p["scale"], p["input_scale"], false,
                             p["self"]);
      });
  WithInPlace(table, table.Add("aten.selu(Tensor self) -> Tensor"))
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return builder.Emit("elu", {call["self"], 1.6732632423543772848, 1.0507009873554804934});
      })
      .Strides(StrideUse::kPropagated);
  WithInPlace(table,
              AddElementwise(
                  table, "aten.celu(Tensor self, Scalar alpha=1.0) -> Tensor", kFloating,
                  [](double x, double alpha) { return x > 0 ? x : alpha * std::expm1(x / alpha); }),
              "Scalar alpha=1.0")
      .Derived("self", [](const Pullback& p) {
        return p.grad().Call("elu_backward", p["alpha"], 1, 1 / p.number("alpha"), false,
                             p["self"]);
      });
  WithInPlace(table, AddElementwise(table, "aten.silu(Tensor self) -> Tensor", kFloating,
                                    [](double x) { return x * Sigmoid(x); }))
      .Derived("self", [](const Pullback& p) { return p.grad().Call("silu_backward", p["self"]); })
      .ToleratesRounding({"self"});
  WithInPlace(table, AddElementwise(table, "aten.mish(Tensor self) -> Tensor", kFloating,
                                    [](double x) { return x * std::tanh(Softplus(x)); }))
      .Derived("self", MishGradient);
  table.AddInPlace(
      AddElementwise(table, "aten.gelu(Tensor self, *, str approximate='none') -> Tensor",
                     {{"none", kFloating, [](double x) { return x * NormalCdf(x); }},
                      {"tanh", kFloating, [](double x) { return x * TanhCdf(x); }}})
          .Spelled("torch.nn.functional.gelu")
          .Derived("self",
                   [](const Pullback& p) {
                     return p.grad().Call("gelu_backward", p["self"], p["approximate"]);
                   })
          .ToleratesRounding({"self"}));
  AddElementwise(table, "aten.softplus(Tensor self, Scalar beta=1, Scalar threshold=20) -> Tensor",
                 kFloating,
                 [](double x, double beta, double limit) {
                   return x * beta > limit ? x : Softplus(x * beta) / beta;
                 })
      .Spelled("torch.nn.functional.softplus")
      .Derived("self",
               [](const Pullback& p) {
                 return p.grad().Call("softplus_backward", p["self"], p["beta"], p["threshold"]);
               })
      .UnderAutocast(Autocast::kFloat32OnGpu);
}

Term Gate(const Term& x, const Invocation& call) {
  const int axis = call.axis("dim");
  if (x.type().rank() == 0 || !AssumeEqual(Mod(x.type().shape[axis], 2), 0))
    Fail("axis {} of {} cannot be halved", axis, ToString(x.type()));
  const Size half = FloorDiv(x.type().shape[axis], 2);
  const std::vector<Term> halves =
      Unpack(x.Call("split_with_sizes", Arg::List({half, half}), axis));
  return halves[0] * halves[1].Call("sigmoid");
}

void AddDefinedActivations(OpTable& table) {
  Define(table, "aten.glu(Tensor self, Axis dim=-1) -> Tensor", Gate)
      .Spelled("torch.nn.functional.glu");
  Define(table, "aten.log_sigmoid(Tensor self) -> Tensor",
         [](const Term& x, const Invocation&) { return Contiguous(-(-x).Call("softplus")); })
      .Spelled("torch.nn.functional.logsigmoid")
      .Spelled("torch.nn.functional.log_sigmoid");
}

// For the gradients whose kernels list `self` first, so that it decides the strides.
Results SelfFirstType(const Invocation& call) {
  Type result = ElementwiseType(call, kCommon);
  result.strides =
      ElementwiseStrides(result.shape, {&call.tensor("self"), &call.tensor("grad_output")});
  return {std::move(result)};
}

void AddGradients(OpTable& table) {
  // These two cancel the output against one, so FP8 storage rounds the input that it comes from.
  AddElementwise(table, "aten.sigmoid_backward(Tensor grad_output, Tensor output) -> Tensor",
                 kFloating, [](double grad, double y) { return grad * (1 - y) * y; })
      .ToleratesRounding({"grad_output", "output"});
  AddElementwise(table, "aten.tanh_backward(Tensor grad_output, Tensor output) -> Tensor",
                 kFloating, [](double grad, double y) { return grad * (1 - y * y); })
      .ToleratesRounding({"grad_output", "output"});
  AddElementwise(
      table, "aten.silu_backward(Tensor grad_output, Tensor self) -> Tensor", kFloating,
      [](double grad, double x) { return grad * Sigmoid(x) * (1 + x * (1 - Sigmoid(x))); })
      .ToleratesRounding({"grad_output", "self"});
  AddElementwise(
      table,
      "aten.gelu_backward(Tensor grad_output, Tensor self, *, str approximate='none') -> Tensor",
      {{"none", kFloating,
        [](double grad, double x) { return grad * (NormalCdf(x) + x * NormalPdf(x)); }},
       {"tanh", kFloating,
        [](double grad, double x) { return grad * (TanhCdf(x) + x * TanhPdf(x)); }}})
      // On a CPU it runs in oneDNN, which does not broadcast.
      .Batched(Family::kPointwise,
               [](Builder& builder, const Siblings& siblings) {
                 return builder.Emit(siblings.op(),
                                     {siblings.Stacked("grad_output"), siblings.Stacked("self"),
                                      siblings["approximate"]});
               })
      .BatchedOnlyIf([](const Invocation& call) {
        return call.tensor("grad_output").shape == call.tensor("self").shape;
      })
      .ToleratesRounding({"grad_output", "self"});
  AddElementwise(
      table, "aten.threshold_backward(Tensor grad_output, Tensor self, Scalar threshold) -> Tensor",
      kCommon, [](double grad, double x, double limit) { return x <= limit ? 0 : grad; })
      .Typed(SelfFirstType, StrideUse::kPropagated)
      .ToleratesRounding({"grad_output", "self"},
                         [](const Invocation& call) { return call.number("threshold") == 0; });
  AddElementwise(table,
                 "aten.leaky_relu_backward(Tensor grad_output, Tensor self, Scalar negative_slope, "
                 "bool self_is_result) -> Tensor",
                 kFloating,
                 [](double grad, double x, double slope) { return x > 0 ? grad : grad * slope; })
      .Typed(SelfFirstType, StrideUse::kPropagated)
      .ToleratesRounding({"grad_output", "self"});
  AddElementwise(table,
                 "aten.hardtanh_backward(Tensor grad_output, Tensor self, Scalar min_val, "
                 "Scalar max_val) -> Tensor",
                 kFloating,
                 [](double grad, double x, double low, double high) {
                   return x <= low || x >= high ? 0 : grad;
                 })
      .ToleratesRounding({"grad_output"});
  AddElementwise(
      table,
      "aten.elu_backward(Tensor grad_output, Scalar alpha, Scalar scale, Scalar input_scale, "
      "bool is_result, Tensor self_or_result) -> Tensor",
      kFloating,
      [](double grad, double alpha, double scale, double input_scale, double is_result, double x) {
        if (x > 0) return grad * scale;
        return grad * input_scale *
               (is_result != 0 ? x + alpha * scale : alpha * scale * std::exp(x * input_scale));
      })
      .ToleratesRounding({"grad_output"});
  AddElementwise(table,
                 "aten.softplus_backward(Tensor grad_output, Tensor self, Scalar beta, "
                 "Scalar threshold) -> Tensor",
                 kFloating,
                 [](double grad, double x, double beta, double limit) {
                   return x * beta > limit ? grad : grad * Sigmoid(x * beta);
                 })
      .ToleratesRounding({"grad_output", "self"});
}

}  // namespace

void AddActivationOps(OpTable& table) {
  AddRectifiers(table);
  AddSmoothActivations(table);
  AddDefinedActivations(table);
  AddGradients(table);
}

}  // namespace graphopt
