// Elementwise arithmetic on several operands: Python's operators, and the fused forms of them.
#include <cmath>

#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/writes.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

using enum Promotion;

// A number on the left of an operator, for an op that keeps the operands' order.
constexpr std::string_view kNumberFirst = "Scalar self, Tensor other";

// Whether the operand `name` is the literal `value`, and leaves the dtype of `self` alone.
bool IsNeutral(const Invocation& call, std::string_view name, int value) {
  if (call[name] != Arg(value) && call[name] != Arg(static_cast<double>(value))) return false;
  if (!call.is_tensor("self") || (call.has("alpha") && call["alpha"] != Arg(1))) return false;
  const Type& self = call.tensor("self");
  return CategoryOf(self.dtype) != Category::kComplex &&
         AutocastDType(call.op(), call.mode(), self) == self.dtype &&
         call.op().type_rule(call).front().dtype == self.dtype;
}

Results SumType(const Invocation& call) {
  Type result = ElementwiseType(call, kCommon);
  if (call["alpha"].is<Float>() && CategoryOf(result.dtype) < Category::kFloat) {
    Fail("alpha must be an integer for {} operands", Name(result.dtype));
  }
  return {std::move(result)};
}

Results DifferenceType(const Invocation& call) {
  for (const char* name : {"self", "other"}) {
    if (ResultType(call.scope(), {call[name]}) == DType::kBool) Fail("it takes no bool operands");
  }
  return SumType(call);
}

// Python's `%` and `//`.
double Remainder(double a, double b) {
  const double rest = std::fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

double FloorQuotient(double a, double b) {
  if (b == 0) return a / b;
  const double rest = std::fmod(a, b);
  return std::nearbyint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0) ? 1 : 0);
}

double Power(double base, double exponent) { return std::pow(base, exponent); }

Arg DividendGradient(const Pullback& p) {
  return p.has("rounding_mode") ? Arg() : p.grad() / p["other"];
}

// From the operands, as in PyTorch: the caller may have written to the result.
Arg DivisorGradient(const Pullback& p) {
  return p.has("rounding_mode") ? Arg() : -p.grad() * (p["self"] / p["other"]) / p["other"];
}

DerivativeRule ModulusGradient(const char* rounding_mode) {
  return [rounding_mode](const Pullback& p) {
    return -p.grad() * p["self"].Call("div.Tensor_mode", p["other"], rounding_mode);
  };
}

// At a base of zero, these two follow PyTorch in giving zero where the formula has no value.
Arg BaseGradient(const Pullback& p) {
  const Term exponent = p["exponent"];
  if (p.is_tensor("exponent")) {
    const Term slope = p["self"].Call("pow.Tensor_Tensor", exponent - 1) * exponent;
    return (p.grad() * slope).Where(exponent.Call("ne.Scalar", 0));
  }
  const double power = p.number("exponent");
  if (power == 0) return {};
  return p.grad() * power *
         (power == 2 ? p["self"] : p["self"].Call("pow.Tensor_Scalar", power - 1));
}

Arg ExponentGradient(const Pullback& p) {
  const Term base = p.is_tensor("self") ? p["self"].Cast(p.result().type().dtype)
                                        : p.result().Call("new_full", Arg::List({}), p["self"]);
  const Term has_value =
      base.Call("ne.Scalar", 0).Call("logical_or", p["exponent"].Call("lt.Scalar", 0));
  return p.grad() * (p.result() * base.Call("log")).Where(has_value);
}

// `scalar_schema` is the overload for a number, which `op` takes just as well.
void AddScalarOverload(OpTable& table, const Op& op, std::string_view scalar_schema) {
  table.AddInPlace(AddLike(table, op, scalar_schema).NormalizedAs(ForwardTo(op.name.c_str())));
}

void AddSums(OpTable& table) {
  Op& add =
      AddElementwise(
          table, "aten.add.Tensor(TensorLike self, TensorLike other, *, Scalar alpha=1) -> Tensor",
          kCommon, [](double a, double b, double alpha) { return a + alpha * b; })
          .Typed(SumType, StrideUse::kPropagated)
          .Takes(OperandRole::kAddend, "self")
          .Takes(OperandRole::kAddend, "other")
          .Spelled("operator.add", kTensorFirst)
          .Spelled("operator.add", kReflected)
          .Spelled("operator.iadd", kReflected)
          .NoOpIf([](const Invocation& call) {  // For floats it would turn -0 into 0.
            return IsNeutral(call, "other", 0) && !IsFloat(call.input().dtype);
          })
          .Derived("self", PassGradient)
          .Derived("other", [](const Pullback& p) { return p.grad() * p["alpha"]; })
          .Is(Trait::kSavesNoOperand)
          .ToleratesRounding({"self", "other"});
  BatchAsForeachAdd(table.AddInPlace(add).Spelled("operator.iadd", kTensorFirst));
  AddScalarOverload(table, add,
                    "aten.add.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor");

  Op& sub =
      AddElementwise(
          table, "aten.sub.Tensor(TensorLike self, TensorLike other, *, Scalar alpha=1) -> Tensor",
          kCommon, [](double a, double b, double alpha) { return a - alpha * b; })
          .Typed(DifferenceType, StrideUse::kPropagated)
          .Spelled("operator.sub", kTensorFirst)
          .Spelled("operator.sub", kNumberFirst)
          .Spelled("operator.isub", kNumberFirst)
          .NoOpIf([](const Invocation& call) { return IsNeutral(call, "other", 0); })
          .Derived("self", PassGradient)
          .Derived("other", [](const Pullback& p) { return -p.grad() * p["alpha"]; })
          .Is(Trait::kSavesNoOperand)
          .Is(Trait::kRoundsBetter);
  Alias(sub, "subtract");
  table.AddInPlace(sub).Spelled("operator.isub", kTensorFirst);
  AddScalarOverload(table, sub,
                    "aten.sub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor");

  for (const char* schema :
       {"aten.rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor",
        "aten.rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1) -> Tensor"}) {
    table.Add(schema)
        .Spelled(".__rsub__")
        .NormalizedAs([](Builder& builder, const Invocation& call) {
          return builder.Emit("sub.Tensor", {call["other"], call["self"], call["alpha"]});
        })
        .Strides(StrideUse::kPropagated);
  }
}

void AddProductsAndQuotients(OpTable& table) {
  const auto by_one = [](const Invocation& call) { return IsNeutral(call, "other", 1); };
  Op& mul = AddElementwise(table, "aten.mul.Tensor(TensorLike self, TensorLike other) -> Tensor",
                           kCommon, [](double a, double b) { return a * b; })
                .Spelled("operator.mul", kTensorFirst)
                .Spelled("operator.mul", kReflected)
                .Spelled("operator.imul", kReflected)
                .NoOpIf(by_one)
                .Derived("self", [](const Pullback& p) { return p.grad() * p["other"]; })
                .Derived("other", [](const Pullback& p) { return p.grad() * p["self"]; })
                .ToleratesRounding({"self", "other"});
  Alias(mul, "multiply");
  table.AddInPlace(mul).Spelled("operator.imul", kTensorFirst);
  AddScalarOverload(table, mul, "aten.mul.Scalar(Tensor self, Scalar other) -> Tensor");

  const Formula quotient = [](double a, double b) { return a / b; };
  Op& div = AddElementwise(table, "aten.div.Tensor(TensorLike self, TensorLike other) -> Tensor",
                           kToFloat, quotient)
                .Spelled("operator.truediv", kTensorFirst)
                .Spelled("torch.div", "Tensor self, TensorLike other, *, str? rounding_mode=None")
                .NoOpIf(by_one)
                .Derived("self", DividendGradient)
                .Derived("other", DivisorGradient)
                .Takes(OperandRole::kPositive, "other")
                .ToleratesRounding({"self"});
  Alias(Alias(div, "divide"), "true_divide");
  table.AddInPlace(div).Spelled("operator.itruediv", kTensorFirst);
  AddScalarOverload(table, div, "aten.div.Scalar(Tensor self, Scalar other) -> Tensor");

  // PyTorch computes `2 / x` in two roundings.
  table.Add("torch.Tensor.__rtruediv__(Tensor self, Scalar other) -> Tensor")
      .Spelled(".__rtruediv__")
      .Spelled("operator.truediv", kReflected)
      .Spelled("operator.itruediv", kReflected)
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return builder.Emit("mul.Tensor",
                            {builder.Emit("reciprocal", {call["self"]}), call["other"]});
      })
      .Strides(StrideUse::kPropagated);

  // From here on, dividing an integer by zero raises.
  Op& rounded =
      AddElementwise(table,
                     "aten.div.Tensor_mode(TensorLike self, TensorLike other, *, str? "
                     "rounding_mode) -> Tensor",
                     {{"", kToFloat, quotient},
                      {"floor", kNumeric, FloorQuotient},
                      {"trunc", kNumeric, [](double a, double b) { return std::trunc(a / b); }}})
          .Derived("self", DividendGradient)
          .Derived("other", DivisorGradient)
          .Takes(OperandRole::kPositive, "other")
          .Is(Trait::kChecksData);
  table.AddInPlace(Alias(rounded, "divide"));
  AddScalarOverload(
      table, rounded,
      "aten.div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode) -> Tensor");

  Op& floor =
      AddElementwise(table, "aten.floor_divide(TensorLike self, TensorLike other) -> Tensor",
                     kNumeric, FloorQuotient)
          .Spelled("operator.floordiv", kTensorFirst)
          .Spelled("operator.floordiv", kNumberFirst)
          .Derived("self", NoGradient)
          .Derived("other", NoGradient)
          .Takes(OperandRole::kPositive, "other")
          .Is(Trait::kChecksData);
  AddLike(table, floor, "aten.floor_divide.Scalar(Tensor self, Scalar other) -> Tensor")
      .NormalizedAs(ForwardTo("floor_divide"));
  table.AddInPlace(floor, "Tensor").Spelled("operator.ifloordiv", kTensorFirst);

  for (const char* schema : {"aten.remainder.Tensor(Tensor self, Tensor other) -> Tensor",
                             "aten.remainder.Scalar(Tensor self, Scalar other) -> Tensor",
                             "aten.remainder.Scalar_Tensor(Scalar self, Tensor other) -> Tensor"}) {
    Op& op = AddElementwise(table, schema, kNumeric, Remainder)
                 .Spelled("operator.mod")
                 .Derived("self", PassGradient)
                 .Derived("other", ModulusGradient("floor"))
                 .Takes(OperandRole::kAddend, "self")
                 .Takes(OperandRole::kPositive, "other")
                 .Is(Trait::kChecksData);
    if (op.name != "remainder.Scalar_Tensor") table.AddInPlace(op).Spelled("operator.imod");
  }
  for (const char* schema : {"aten.fmod.Tensor(Tensor self, Tensor other) -> Tensor",
                             "aten.fmod.Scalar(Tensor self, Scalar other) -> Tensor"}) {
    const Formula rest = [](double a, double b) { return std::fmod(a, b); };
    table.AddInPlace(AddElementwise(table, schema, kNumeric, rest)
                         .Derived("self", PassGradient)
                         .Derived("other", ModulusGradient("trunc"))
                         .Takes(OperandRole::kAddend, "self")
                         .Takes(OperandRole::kPositive, "other")
                         .Is(Trait::kChecksData));
  }
}

void AddPowers(OpTable& table) {
  Op& power =
      AddElementwise(table, "aten.pow.Tensor_Tensor(Tensor self, Tensor exponent) -> Tensor",
                     kCommon, Power)
          .Spelled("operator.pow")
          .Derived("self", BaseGradient)
          .Derived("exponent", ExponentGradient)
          .UnderAutocast(Autocast::kFloat32OnGpu);
  table.AddInPlace(power, "Tensor").Spelled("operator.ipow");

  Op& fixed =
      AddLike(table, power, "aten.pow.Tensor_Scalar(Tensor self, Scalar exponent) -> Tensor")
          .Spelled("operator.pow")
          .Typed(
              [](const Invocation& call) {
                Type result = ElementwiseType(call, kCommon);
                if (CategoryOf(result.dtype) == Category::kInteger && call["exponent"].is<Size>() &&
                    SurelyLessEqual(call.size("exponent"), -1)) {
                  Fail("integers have no negative powers");
                }
                return Results{std::move(result)};
              },
              StrideUse::kPropagated)
          .NoOpIf([](const Invocation& call) { return IsNeutral(call, "exponent", 1); })
          // The exponent multiplies the relative error, and a negative one divides.
          .ToleratesRounding({"self"}, [](const Invocation& call) {
            return call.number("exponent") >= 0 && call.number("exponent") <= 4;
          });
  table.AddInPlace(fixed, "Scalar").Spelled("operator.ipow");

  AddLike(table, power, "aten.pow.Scalar(Scalar self, Tensor exponent) -> Tensor")
      .Spelled("operator.pow")
      .Typed(
          [](const Invocation& call) {
            const Type result = ElementwiseType(call, kCommon);
            return Results{call.Fresh(result.dtype, result.shape)};
          },
          StrideUse::kIgnored);

  table.AddInPlace(table.Add("aten.square(Tensor self) -> Tensor")
                       .NormalizedAs([](Builder& builder, const Invocation& call) {
                         return builder.Emit("pow.Tensor_Scalar", {call["self"], 2});
                       })
                       .Strides(StrideUse::kPropagated)
                       .ToleratesRounding({"self"}));
}

void AddFusedArithmetic(OpTable& table) {
  table.AddInPlace(
      AddElementwise(
          table,
          "aten.addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
          kNumeric, [](double x, double a, double b, double value) { return x + value * a * b; })
          .Takes(OperandRole::kAddend, "self")
          .Derived("self", PassGradient)
          .Derived("tensor1",
                   [](const Pullback& p) { return p.grad() * p["value"] * p["tensor2"]; })
          .Derived("tensor2",
                   [](const Pullback& p) { return p.grad() * p["value"] * p["tensor1"]; })
          .ToleratesRounding({"self", "tensor1", "tensor2"}));
  table.AddInPlace(
      AddElementwise(
          table,
          "aten.addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1) -> Tensor",
          kFloating, [](double x, double a, double b, double value) { return x + value * a / b; })
          .Takes(OperandRole::kAddend, "self")
          .Derived("self", PassGradient)
          .Derived("tensor1",
                   [](const Pullback& p) { return p.grad() * p["value"] / p["tensor2"]; })
          .Derived("tensor2",
                   [](const Pullback& p) {
                     return -p.grad() * p["value"] * p["tensor1"] / p["tensor2"] / p["tensor2"];
                   })
          .ToleratesRounding({"self", "tensor1"}));
  // PyTorch's compiler emits this with numbers too.
  AddElementwise(table, "prims.fma(TensorLike a, TensorLike b, TensorLike c) -> Tensor", kCommon,
                 [](double a, double b, double c) { return a * b + c; })
      .Derived("a", [](const Pullback& p) { return p.grad() * p["b"]; })
      .Derived("b", [](const Pullback& p) { return p.grad() * p["a"]; })
      .Derived("c", PassGradient)
      .ToleratesRounding({"a", "b", "c"});
  for (const char* schema :
       {"aten.lerp.Scalar(Tensor self, Tensor end, Scalar weight) -> Tensor",
        "aten.lerp.Tensor(Tensor self, Tensor end, Tensor weight) -> Tensor"}) {
    table.AddInPlace(
        AddElementwise(table, schema, kFloating,
                       [](double a, double b, double weight) { return a + weight * (b - a); })
            .Derived("self", [](const Pullback& p) { return p.grad() - p.grad() * p["weight"]; })
            .Derived("end", [](const Pullback& p) { return p.grad() * p["weight"]; })
            .Derived("weight",
                     [](const Pullback& p) { return p.grad() * (p["end"] - p["self"]); }));
  }
}

}  // namespace

void AddArithmeticOps(OpTable& table) {
  AddSums(table);
  AddProductsAndQuotients(table);
  AddPowers(table);
  AddFusedArithmetic(table);
}

}  // namespace graphopt
