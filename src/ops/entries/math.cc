// Elementwise functions as in <cmath>.
#include <cmath>
#include <numbers>

#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

using enum Promotion;

// Adds `name` and its in-place variant.
Op& AddUnary(OpTable& table, std::string_view name, Promotion promotion, Formula formula,
             DerivativeRule derivative) {
  Op& op = AddElementwise(table, fmt::format("aten.{}(Tensor self) -> Tensor", name), promotion,
                          std::move(formula));
  table.AddInPlace(op);
  return op.Derived("self", std::move(derivative));
}

Results AbsType(const Invocation& call) {
  if (CategoryOf(call.input().dtype) == Category::kComplex) GiveUp("the operand is complex");
  return {ElementwiseType(call, kNumeric)};
}

void NanToNum(const Evaluation& call, absl::Span<Tensor> results) {
  const auto given_or = [&](const char* name, double otherwise) {
    return call.has(name) ? call.number(name) : otherwise;
  };
  const double largest = LargestFinite(results[0].dtype), nan = given_or("nan", 0);
  const double high = given_or("posinf", largest), low = given_or("neginf", -largest);
  Elements elements = call.data("self").Read();
  for (double& x : elements) {
    if (!std::isfinite(x)) x = std::isnan(x) ? nan : x > 0 ? high : low;
  }
  results[0].Write(elements);
}

Term ErfGradient(const Pullback& p) {
  return p.grad() * ((-(p["self"] * p["self"])).Call("exp") * (2 * std::numbers::inv_sqrtpi));
}

Term AsinGradient(const Pullback& p) { return p.grad() / (1 - p["self"] * p["self"]).Call("sqrt"); }

void AddTameFunctions(OpTable& table) {
  const auto add = [&](std::string_view name, Formula formula, DerivativeRule derivative) -> Op& {
    return AddUnary(table, name, kToFloat, std::move(formula), std::move(derivative));
  };
  add(
      "sqrt", [](double x) { return std::sqrt(x); },
      [](const Pullback& p) { return p.grad() / (p.result() * 2); })
      .Takes(OperandRole::kPositive, "self");
  add(
      "exp2", [](double x) { return std::exp2(x); },
      [](const Pullback& p) { return p.grad() * p.result() * std::numbers::ln2; });
  add(
      "atan", [](double x) { return std::atan(x); },
      [](const Pullback& p) { return p.grad() / (p["self"] * p["self"] + 1); });
  add(
      "asinh", [](double x) { return std::asinh(x); },
      [](const Pullback& p) { return p.grad() * (p["self"] * p["self"] + 1).Call("rsqrt"); });
  add(
      "acosh", [](double x) { return std::acosh(x); },
      [](const Pullback& p) { return p.grad() * (p["self"] * p["self"] - 1).Call("rsqrt"); });
  add(
      "atanh", [](double x) { return std::atanh(x); },
      [](const Pullback& p) { return p.grad() / (1 - p["self"] * p["self"]); });
  add(
      "erfc", [](double x) { return std::erfc(x); },
      [](const Pullback& p) { return -ErfGradient(p); });
  add(
      "sin", [](double x) { return std::sin(x); },
      [](const Pullback& p) { return p.grad() * p["self"].Call("cos"); })
      .Is(Trait::kRoundsBetter);
  add(
      "cos", [](double x) { return std::cos(x); },
      [](const Pullback& p) { return -p.grad() * p["self"].Call("sin"); })
      .Is(Trait::kRoundsBetter);
  add(
      "erf", [](double x) { return std::erf(x); }, ErfGradient)
      .Spelled("torch.special.erf")
      .ToleratesRounding({"self"});
  add(
      "tanh", [](double x) { return std::tanh(x); },
      [](const Pullback& p) { return p.grad().Call("tanh_backward", p.result()); })
      .Is(Trait::kKeepsSign)
      .Is(Trait::kSavesNoOperand)
      .Spelled("torch.nn.functional.tanh")
      .ToleratesRounding({"self"});
  add(
      "sigmoid", [](double x) { return 1 / (1 + std::exp(-x)); },
      [](const Pullback& p) { return p.grad().Call("sigmoid_backward", p.result()); })
      .Is(Trait::kNeverNegative)
      .Is(Trait::kSavesNoOperand)
      .Spelled("torch.nn.functional.sigmoid")
      .Spelled("torch.special.expit")
      .ToleratesRounding({"self"});
}

// Autocast keeps these in float32, as their results need its range.
void AddSteepFunctions(OpTable& table) {
  const auto add = [&](std::string_view name, Formula formula, DerivativeRule derivative) -> Op& {
    return AddUnary(table, name, kToFloat, std::move(formula), std::move(derivative))
        .UnderAutocast(Autocast::kFloat32OnGpu);
  };
  add(
      "exp", [](double x) { return std::exp(x); },
      [](const Pullback& p) { return p.grad() * p.result(); })
      .Is(Trait::kNeverNegative)
      .Is(Trait::kSavesNoOperand);
  add(
      "expm1", [](double x) { return std::expm1(x); },
      [](const Pullback& p) { return p.grad() * (p.result() + 1); });
  add(
      "log", [](double x) { return std::log(x); },
      [](const Pullback& p) { return p.grad() / p["self"]; })
      .Takes(OperandRole::kPositive, "self");
  add(
      "log2", [](double x) { return std::log2(x); },
      [](const Pullback& p) { return p.grad() / p["self"] * std::numbers::log2e; })
      .Takes(OperandRole::kPositive, "self");
  add(
      "log10", [](double x) { return std::log10(x); },
      [](const Pullback& p) { return p.grad() / p["self"] * std::numbers::log10e; });
  add(
      "log1p", [](double x) { return std::log1p(x); },
      [](const Pullback& p) { return p.grad() / (p["self"] + 1); })
      .Takes(OperandRole::kPositive, "self");
  add(
      "rsqrt", [](double x) { return 1 / std::sqrt(x); },
      [](const Pullback& p) { return p.grad() * -0.5 * p.result().Call("pow.Tensor_Scalar", 3); })
      .Takes(OperandRole::kPositive, "self");
  add(
      "reciprocal", [](double x) { return 1 / x; },
      [](const Pullback& p) { return -p.grad() * (p.result() * p.result()); })
      .Takes(OperandRole::kPositive, "self");
  add(
      "tan", [](double x) { return std::tan(x); },
      [](const Pullback& p) { return p.grad() * (p.result() * p.result() + 1); });
  add("asin", [](double x) { return std::asin(x); }, AsinGradient);
  add(
      "acos", [](double x) { return std::acos(x); },
      [](const Pullback& p) { return -AsinGradient(p); });
  add(
      "sinh", [](double x) { return std::sinh(x); },
      [](const Pullback& p) { return p.grad() * p["self"].Call("cosh"); });
  add(
      "cosh", [](double x) { return std::cosh(x); },
      [](const Pullback& p) { return p.grad() * p["self"].Call("sinh"); });
}

Term AngleGradient(const Pullback& p) {
  const Term square = p["self"] * p["self"] + p["other"] * p["other"];
  return p.grad() * square.Call("reciprocal").Where(square.Call("ne.Scalar", 0));
}

// An `out` of another shape would be resized.
Results StoredAngleType(const Invocation& call) {
  const Type& out = call.tensor("out");
  if (Broadcast(call.tensor("self").shape, call.tensor("other").shape) != out.shape ||
      !IsFloat(out.dtype))
    GiveUp("the result does not fit 'out'");
  return {out};
}

void AddAngle(OpTable& table) {
  table.AddInPlace(
      AddElementwise(table, "aten.atan2(Tensor self, Tensor other) -> Tensor", kToFloat,
                     [](double y, double x) { return std::atan2(y, x); })
          .Derived("self", [](const Pullback& p) { return AngleGradient(p) * p["other"]; })
          .Derived("other", [](const Pullback& p) { return -AngleGradient(p) * p["self"]; }));
  table.Add("aten.atan2.out(Tensor self, Tensor other, *, Tensor(a!) out) -> Tensor(a!)")
      .Typed(StoredAngleType, StrideUse::kObserved)
      .WithEffects([](const Invocation& call, Effects&) { StoredAngleType(call); })
      .TrainedAs([](Builder& builder, const Invocation& call) {
        StoredAngleType(call);
        return builder.Emit("copy_",
                            {call["out"], builder.Emit("atan2", {call["self"], call["other"]})});
      });
}

}  // namespace

void AddMathOps(OpTable& table) {
  Op& neg = AddUnary(
      table, "neg", kNumeric, [](double x) { return -x; },
      [](const Pullback& p) { return -p.grad(); });
  Alias(neg, "negative").Spelled("operator.neg").ToleratesRounding({"self"});
  Op& abs = AddUnary(
      table, "abs", kNumeric, [](double x) { return std::abs(x); },
      [](const Pullback& p) { return p.grad() * p["self"].Call("sgn"); });
  Alias(abs, "absolute")
      .Is(Trait::kNeverNegative)
      .Spelled("operator.abs")
      .Spelled("builtins.abs")
      .Typed(AbsType, StrideUse::kPropagated);
  for (const char* name : {"sign", "sgn"}) {
    AddUnary(table, name, kCommon, [](double x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }, NoGradient);
  }

  AddUnary(table, "floor", kNumeric, [](double x) { return std::floor(x); }, NoGradient);
  AddUnary(table, "ceil", kNumeric, [](double x) { return std::ceil(x); }, NoGradient);
  AddUnary(table, "trunc", kNumeric, [](double x) { return std::trunc(x); }, NoGradient);
  AddUnary(table, "round", kNumeric, [](double x) { return std::nearbyint(x); }, NoGradient);

  AddTameFunctions(table);
  AddSteepFunctions(table);
  AddAngle(table);

  table.AddInPlace(
      AddElementwise(
          table,
          "aten.nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) "
          "-> "
          "Tensor",
          [](const Invocation& call) { return Results{ElementwiseType(call, kCommon)}; }, NanToNum)
          .Derived("self",
                   [](const Pullback& p) { return p.grad() * p["self"].Call("isfinite"); }));
}

}  // namespace graphopt
