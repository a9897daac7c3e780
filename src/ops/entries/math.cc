// Elementwise functions of one tensor, as in <cmath>.
#include <cmath>
#include <limits>

#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

using enum Promotion;

// Adds `name` and its in-place variant.
Op& AddUnary(OpTable& table, std::string_view name, Promotion promotion, Formula formula) {
  Op& op = AddElementwise(table, fmt::format("aten.{}(Tensor self) -> Tensor", name), promotion,
                          std::move(formula));
  table.AddInPlace(op);
  return op;
}

Results AbsType(const Invocation& call) {
  if (CategoryOf(call.input().dtype) == Category::kComplex) GiveUp("the operand is complex");
  return {ElementwiseType(call, kNumeric)};
}

double LargestFinite(DType dtype) {
  if (dtype == DType::kFloat16) return 65504;
  if (dtype == DType::kBFloat16) return 0x1.FEp127;
  return dtype == DType::kFloat32 ? std::numeric_limits<float>::max()
                                  : std::numeric_limits<double>::max();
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

}  // namespace

void AddMathOps(OpTable& table) {
  Op& neg = AddUnary(table, "neg", kNumeric, [](double x) { return -x; });
  Alias(neg, "negative").Spelled("operator.neg").BearsRounding({"self"});
  Op& abs = AddUnary(table, "abs", kNumeric, [](double x) { return std::abs(x); });
  Alias(abs, "absolute")
      .Spelled("operator.abs")
      .Spelled("builtins.abs")
      .Typed(AbsType, StrideUse::kPropagated);
  for (const char* name : {"sign", "sgn"}) {
    AddUnary(table, name, kCommon, [](double x) { return x > 0 ? 1 : x < 0 ? -1 : 0; });
  }

  AddUnary(table, "floor", kNumeric, [](double x) { return std::floor(x); });
  AddUnary(table, "ceil", kNumeric, [](double x) { return std::ceil(x); });
  AddUnary(table, "trunc", kNumeric, [](double x) { return std::trunc(x); });
  AddUnary(table, "round", kNumeric, [](double x) { return std::nearbyint(x); });

  AddUnary(table, "sqrt", kToFloat, [](double x) { return std::sqrt(x); });
  AddUnary(table, "exp2", kToFloat, [](double x) { return std::exp2(x); });
  AddUnary(table, "atan", kToFloat, [](double x) { return std::atan(x); });
  AddUnary(table, "erfc", kToFloat, [](double x) { return std::erfc(x); });

  const auto add_smooth = [&](std::string_view name, Formula formula) -> Op& {
    return AddUnary(table, name, kToFloat, std::move(formula)).BearsRounding({"self"});
  };
  add_smooth("sin", [](double x) { return std::sin(x); });
  add_smooth("cos", [](double x) { return std::cos(x); });
  add_smooth("erf", [](double x) { return std::erf(x); }).Spelled("torch.special.erf");
  add_smooth("tanh", [](double x) { return std::tanh(x); }).Spelled("torch.nn.functional.tanh");
  add_smooth("sigmoid", [](double x) { return 1 / (1 + std::exp(-x)); })
      .Spelled("torch.nn.functional.sigmoid")
      .Spelled("torch.special.expit");

  // Autocast keeps these in float32, as their results need its range.
  const auto add_steep = [&](std::string_view name, Formula formula) {
    AddUnary(table, name, kToFloat, std::move(formula)).UnderAutocast(Autocast::kFloat32OnGpu);
  };
  add_steep("exp", [](double x) { return std::exp(x); });
  add_steep("expm1", [](double x) { return std::expm1(x); });
  add_steep("log", [](double x) { return std::log(x); });
  add_steep("log2", [](double x) { return std::log2(x); });
  add_steep("log10", [](double x) { return std::log10(x); });
  add_steep("log1p", [](double x) { return std::log1p(x); });
  add_steep("rsqrt", [](double x) { return 1 / std::sqrt(x); });
  add_steep("reciprocal", [](double x) { return 1 / x; });
  add_steep("tan", [](double x) { return std::tan(x); });
  add_steep("asin", [](double x) { return std::asin(x); });
  add_steep("acos", [](double x) { return std::acos(x); });
  add_steep("sinh", [](double x) { return std::sinh(x); });
  add_steep("cosh", [](double x) { return std::cosh(x); });

  table.AddInPlace(AddElementwise(
      table,
      "aten.nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None) -> "
      "Tensor",
      [](const Invocation& call) { return Results{ElementwiseType(call, kCommon)}; }, NanToNum));
}

}  // namespace graphopt
