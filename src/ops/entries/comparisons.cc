// Elementwise ops that compare, combine truth values, or choose between operands.
#include <cmath>
#include <limits>

#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

using enum Promotion;

// The overload of a binary op for a second operand of `kind`, which is Tensor or Scalar.
std::string BinarySchema(std::string_view name, std::string_view kind) {
  return fmt::format("aten.{0}.{1}(Tensor self, {1} other) -> Tensor", name, kind);
}

// `mirror` is the operator that means the same with the operands swapped.
void AddComparison(OpTable& table, std::string_view name, std::string_view mirror,
                   std::string_view alias, const Formula& formula) {
  for (const std::string_view kind : {"Tensor", "Scalar"}) {
    Op& op = AddElementwise(table, BinarySchema(name, kind), kToBool, formula)
                 .Spelled(fmt::format("operator.{}", name))
                 .Spelled(fmt::format(".__{}__", name));
    if (kind == "Scalar") op.Spelled(fmt::format("operator.{}", mirror), kReflected);
    // Rounding keeps a sign.
    if (kind == "Scalar" && mirror != name) {
      op.ToleratesRounding({"self"},
                           [](const Invocation& call) { return call.number("other") == 0; });
    }
    if (!alias.empty()) Alias(op, alias);
  }
}

void AddComparisons(OpTable& table) {
  AddComparison(table, "eq", "eq", "", [](double a, double b) { return a == b; });
  AddComparison(table, "ne", "ne", "not_equal", [](double a, double b) { return a != b; });
  AddComparison(table, "lt", "gt", "less", [](double a, double b) { return a < b; });
  AddComparison(table, "le", "ge", "less_equal", [](double a, double b) { return a <= b; });
  AddComparison(table, "gt", "lt", "greater", [](double a, double b) { return a > b; });
  AddComparison(table, "ge", "le", "greater_equal", [](double a, double b) { return a >= b; });

  AddElementwise(table, "aten.isnan(Tensor self) -> Tensor", kToBool,
                 [](double x) { return std::isnan(x); });
  AddElementwise(table, "aten.isinf(Tensor self) -> Tensor", kToBool,
                 [](double x) { return std::isinf(x); });
  AddElementwise(table, "aten.isfinite(Tensor self) -> Tensor", kToBool,
                 [](double x) { return std::isfinite(x); });
}

int64_t Bits(double integer) { return static_cast<int64_t>(integer); }

// Adds `logical_<name>` and `bitwise_<name>`.
void AddConnective(OpTable& table, std::string_view name, const char* python_operator,
                   const Formula& logical, const Formula& bitwise) {
  table.AddInPlace(AddElementwise(
      table, fmt::format("aten.logical_{}(Tensor self, Tensor other) -> Tensor", name), kToBool,
      logical));
  for (const std::string_view kind : {"Tensor", "Scalar"}) {
    Op& op = AddElementwise(table, BinarySchema(fmt::format("bitwise_{}", name), kind), kIntegral,
                            bitwise);
    Alias(op, fmt::format("__{}__", name)).Spelled(python_operator);
    if (kind == "Scalar") op.Spelled(python_operator, kReflected);
    Alias(table.AddInPlace(op), fmt::format("__i{}__", name))
        .Spelled(fmt::format("operator.i{}", name));
  }
}

void Invert(const Evaluation& call, absl::Span<Tensor> results) {
  Elements elements = call.data("self").Read();
  for (double& x : elements) x = (results[0].dtype == DType::kBool ? 1 : -1) - x;
  results[0].Write(elements);
}

void AddLogic(OpTable& table) {
  AddConnective(
      table, "and", "operator.and_", [](double a, double b) { return a != 0 && b != 0; },
      [](double a, double b) { return Bits(a) & Bits(b); });
  AddConnective(
      table, "or", "operator.or_", [](double a, double b) { return a != 0 || b != 0; },
      [](double a, double b) { return Bits(a) | Bits(b); });
  AddConnective(
      table, "xor", "operator.xor", [](double a, double b) { return (a != 0) != (b != 0); },
      [](double a, double b) { return Bits(a) ^ Bits(b); });
  AddElementwise(
      table, "aten.bitwise_left_shift.Tensor(Tensor self, Tensor other) -> Tensor", kIntegral,
      [](double a, double b) { return b < 0 || b >= 64 ? 0 : std::ldexp(a, static_cast<int>(b)); });
  table.AddInPlace(AddElementwise(table, "aten.logical_not(Tensor self) -> Tensor", kToBool,
                                  [](double x) { return x == 0; }));
  table.AddInPlace(
      AddElementwise(
          table, "aten.bitwise_not(Tensor self) -> Tensor",
          [](const Invocation& call) { return Results{ElementwiseType(call, kIntegral)}; }, Invert)
          .Spelled("operator.invert"));
}

Results ClampType(const Invocation& call) {
  if (!call.has("min") && !call.has("max")) Fail("it needs a min or a max");
  return {ElementwiseType(call, kCommon)};
}

void Clamp(const Evaluation& call, absl::Span<Tensor> results) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const Args operands = {call["self"], call.has("min") ? call["min"] : Arg(-kInfinity),
                         call.has("max") ? call["max"] : Arg(kInfinity)};
  MapElements(
      call, operands, results[0].dtype, results[0].dtype,
      [](double x, double low, double high) { return Smaller(Larger(x, low), high); }, results[0]);
}

Term Compared(const Pullback& p, const char* a, std::string_view relation, const char* b) {
  return p[a].Call(fmt::format("{}.{}", relation, p.is_tensor(b) ? "Tensor" : "Scalar"), p[b]);
}

// A tie shares the gradient evenly.
Op& AddExtremum(OpTable& table, std::string_view name, Formula formula, const char* loses) {
  const auto gradient = [loses](const char* own, const char* rival) {
    return [=](const Pullback& p) {
      const Term share = Compared(p, own, "eq", rival).Call("where.self", p.grad() / 2, p.grad());
      return share.Call("masked_fill.Scalar", Compared(p, own, loses, rival), 0);
    };
  };
  return AddElementwise(table, fmt::format("aten.{}(Tensor self, Tensor other) -> Tensor", name),
                        kCommon, std::move(formula))
      .Derived("self", gradient("self", "other"))
      .Derived("other", gradient("other", "self"));
}

Arg ClampedGradient(const Pullback& p) {
  if (!p.has("max")) return p.grad().Where(Compared(p, "self", "gt", "min"));
  const Term fits = Compared(p, "self", "lt", "max");
  return p.grad().Where(p.has("min") ? fits.Call("logical_and", Compared(p, "self", "gt", "min"))
                                     : fits);
}

Arg ClampByExtrema(Builder& builder, const Invocation& call) {
  Term x(builder, call["self"]);
  if (call.has("min")) x = x.Call("maximum", call["min"]);
  return call.has("max") ? x.Call("minimum", call["max"]) : x;
}

Op& AddClamp(OpTable& table, std::string_view schema) {
  Op& op = AddElementwise(table, schema, ClampType, Clamp);
  return op.name.ends_with("Tensor") ? op.TrainedAs(ClampByExtrema)
                                     : op.Derived("self", ClampedGradient);
}

void AddExtrema(OpTable& table) {
  const Op& maximum = AddExtremum(table, "maximum", Larger, "lt");
  const Op& minimum = AddExtremum(table, "minimum", Smaller, "gt");
  AddLike(table, maximum, "aten.max.other(Tensor self, Tensor other) -> Tensor")
      .NormalizedAs(ForwardTo("maximum"));
  AddLike(table, minimum, "aten.min.other(Tensor self, Tensor other) -> Tensor")
      .NormalizedAs(ForwardTo("minimum"));

  for (const char* schema :
       {"aten.clamp(Tensor self, Scalar? min=None, Scalar? max=None) -> Tensor",
        "aten.clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None) -> Tensor"}) {
    Op& clamp = Alias(AddClamp(table, schema), "clip");
    Alias(table.AddInPlace(clamp), "clip_");
  }
  for (const char* schema : {"aten.clamp_min(Tensor self, Scalar min) -> Tensor",
                             "aten.clamp_min.Tensor(Tensor self, Tensor min) -> Tensor",
                             "aten.clamp_max(Tensor self, Scalar max) -> Tensor",
                             "aten.clamp_max.Tensor(Tensor self, Tensor max) -> Tensor"}) {
    table.AddInPlace(AddClamp(table, schema));
  }
}

Arg LowerWhere(Builder& builder, const Invocation& call) {
  const Type result = ElementwiseType(call, kCommon);
  const auto as_tensor = [&](const char* name) {
    if (call.is_tensor(name)) return call[name];
    const Named device{Named::Kind::kDevice, result.device};
    return builder.Emit("scalar_tensor", {call[name], result.dtype, Arg(), device});
  };
  return builder.Emit("where.self", {call["condition"], as_tensor("self"), as_tensor("other")});
}

Results MaskedFillType(const Invocation& call) {
  const Type &self = call.tensor("self"), &mask = call.tensor("mask");
  if (mask.dtype != DType::kBool) Fail("the mask must be bool, not {}", Name(mask.dtype));
  if (call.is_tensor("value") && call.tensor("value").rank() > 0) {
    Fail("the value must be 0-d, not {}", ToString(call.tensor("value").shape));
  }
  return {call.Fresh(self.dtype, Broadcast(self.shape, mask.shape))};
}

void AddChoices(OpTable& table) {
  const Op& where =
      AddElementwise(table,
                     "aten.where.self(Tensor condition, Tensor self, Tensor other) -> Tensor",
                     kCommon, [](double holds, double a, double b) { return holds != 0 ? a : b; })
          .Spelled(".where", "Tensor self, Tensor condition, Tensor other")
          .Derived("self", [](const Pullback& p) { return p.grad().Where(p["condition"]); })
          .Derived("other",
                   [](const Pullback& p) {
                     return p["condition"].Call("where.ScalarSelf", 0, p.grad());
                   })
          .ToleratesRounding({"self", "other"});
  const auto add_with_number = [&](std::string_view schema) -> Op& {
    return AddLike(table, where, schema).LoweredAs(LowerWhere);
  };
  add_with_number("aten.where.ScalarOther(Tensor condition, Tensor self, Scalar other) -> Tensor")
      .Spelled(".where", "Tensor self, Tensor condition, Scalar other");
  add_with_number("aten.where.ScalarSelf(Tensor condition, Scalar self, Tensor other) -> Tensor");
  add_with_number("aten.where.Scalar(Tensor condition, Scalar self, Scalar other) -> Tensor");

  Op& fill = AddElementwise(
                 table, "aten.masked_fill.Scalar(Tensor self, Tensor mask, Scalar value) -> Tensor",
                 kCommon, [](double x, double mask, double value) { return mask ? value : x; })
                 .Typed(MaskedFillType, StrideUse::kIgnored)
                 .Derived("self",
                          [](const Pullback& p) {
                            return p.grad().Call("masked_fill.Scalar", p["mask"], 0);
                          })
                 .Derived("value", [](const Pullback& p) { return p.grad().Where(p["mask"]); })
                 .ToleratesRounding({"self"});
  table.AddInPlace(fill);
  table.AddInPlace(
      AddLike(table, fill,
              "aten.masked_fill.Tensor(Tensor self, Tensor mask, Tensor value) -> Tensor")
          .Is(Trait::kPointwise)
          .Batched(Family::kPointwise, [&fill](Builder& builder, const Siblings& siblings) {
            if (!siblings.shared("value")) GiveUp("masked_fill takes one value only");
            return fill.batch_rule(builder, siblings);
          }));
}

}  // namespace

void AddComparisonOps(OpTable& table) {
  AddComparisons(table);
  AddLogic(table);
  AddExtrema(table);
  AddChoices(table);
}

}  // namespace graphopt
