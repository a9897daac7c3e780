// Pointwise ops, as formulas in the kernels' few functions.
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/rules.h"
#include "runtime/lowerings/lowering.h"

namespace graphopt::tiles {
namespace {

using enum Function;
using Formula = std::function<Tile(const Site&)>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

Tile Sigmoid(const Tile& x) { return Apply(kSigmoid, {x}); }
Tile Tanh(const Tile& x) { return Apply(kTanh, {x}); }
Tile Not(const Tile& x) { return Equal(x, 0); }
Tile Clamp(const Tile& x, const Tile& low, const Tile& high) {
  return Apply(kMin, {Apply(kMax, {x, low}), high});
}
Tile Softplus(const Tile& x) { return Apply(kLog1p, {Exp(x)}); }
Tile Scaled(const Site& s, const char* name, const char* factor) {
  return s.number(factor) == 1 ? s(name) : s(name) * s(factor);
}

// GELU is x times this.
Tile GeluGate(const Site& s) {
  const Tile x = s("self");
  if (s.text("approximate") == "none")
    return MulAdd(Apply(kErf, {x * (1 / std::numbers::sqrt2)}), 0.5, 0.5);
  return Sigmoid(x * MulAdd(x * x, 2 * kGeluScale * kGeluCubic, 2 * kGeluScale));
}

Tile GeluBackward(const Site& s) {
  const Tile x = s("self"), gate = GeluGate(s), square = x * x;
  const Tile slope =
      s.text("approximate") == "none"
          ? Exp(square * -0.5) * (kGeluScale / 2)
          : gate * (1 - gate) * MulAdd(square, 6 * kGeluScale * kGeluCubic, 2 * kGeluScale);
  return s("grad_output") * MulAdd(x, slope, gate);
}

Tile EluBackward(const Site& s) {
  const Tile x = s("self_or_result");
  const double scale = s.number("scale"), rate = s.number("input_scale");
  if (s.flag("is_result")) GiveUp("the runtime takes the operand of elu, not its result");
  return s("grad_output") *
         Select(0 < x, scale, Exp(x * rate) * (s.number("alpha") * scale * rate));
}

// The exponents for which PyTorch too multiplies or takes roots, and those of their derivatives.
Tile Power(const Site& s) {
  const Tile x = s("self");
  const double exponent = s.number("exponent");
  if (exponent == 0.5) return Sqrt(x);
  if (exponent == -0.5) return Apply(kRsqrt, {x});
  if (exponent == -1.5 && s.builder.is_in_backward()) return 1 / (x * Sqrt(x));
  if (exponent != std::trunc(exponent) || exponent == 0 || std::abs(exponent) > 4 ||
      (exponent < -2 && !s.builder.is_in_backward()))
    GiveUp("the runtime has no kernel for the exponent {}", exponent);
  Tile power = std::abs(exponent) == 1 ? Apply(kCopy, {x}) : x * x;
  for (int reached = 2; reached < std::abs(exponent); ++reached) power = power * x;
  return exponent > 0 ? power : 1 / power;
}

// Both sides are compared in their promoted dtype, which a number or a 0-d tensor does not widen.
Tile Compared(const Site& s, const char* name) {
  const bool narrows = ResultType(s.scope(), {s["self"], s["other"]}) == DType::kBFloat16 &&
                       !(s.is_tensor(name) && s.tensor(name).dtype == DType::kBFloat16);
  return narrows ? Apply(kRoundToBFloat16, {s(name)}) : s(name);
}
Tile Self(const Site& s) { return Compared(s, "self"); }
Tile Rival(const Site& s) { return Compared(s, "other"); }

class Formulas {
 public:
  explicit Formulas(Lowerings& lowerings) : lowerings_(lowerings) {}

  // For arithmetic, which means something else on truth values and integers.
  void Add(std::string_view name, const Formula& formula) {
    AddForAnyDType(name, [formula](const Site& s) {
      if (!IsFloat(s.results[0].dtype)) GiveUp("its result is not floating-point");
      return formula(s);
    });
  }
  void Add(std::string_view name, Function function) {
    Add(name, [function](const Site& s) {
      return ArityOf(function) == 1 ? Apply(function, {s("self")})
                                    : Apply(function, {s("self"), s("other")});
    });
  }
  void AddForAnyDType(std::string_view name, Formula formula) {
    lowerings_[name] = {
        [formula = std::move(formula)](const Site& s) { return Views{formula(s).view}; },
        /*uses_derivatives=*/true};
  }

 private:
  Lowerings& lowerings_;
};

void AddArithmetic(Formulas& formulas) {
  formulas.Add("add.Tensor", [](const Site& s) { return s("self") + Scaled(s, "other", "alpha"); });
  formulas.Add("sub.Tensor", [](const Site& s) { return s("self") - Scaled(s, "other", "alpha"); });
  formulas.Add("mul.Tensor", kMul);
  formulas.Add("div.Tensor", kDiv);
  formulas.Add("maximum", kMax);
  formulas.Add("minimum", kMin);
  formulas.Add("addcmul", [](const Site& s) {
    return MulAdd(Scaled(s, "tensor1", "value"), s("tensor2"), s("self"));
  });
  formulas.Add("pow.Tensor_Scalar", Power);
  formulas.Add("neg", [](const Site& s) { return s("self") * -1; });
  formulas.Add("abs", kAbs);
  formulas.Add("sgn", [](const Site& s) { return (0 < s("self")) - (s("self") < 0); });
  formulas.Add("reciprocal", [](const Site& s) { return 1 / s("self"); });
  formulas.Add("sqrt", kSqrt);
  formulas.Add("rsqrt", kRsqrt);
  formulas.Add("exp", kExp);
  formulas.Add("expm1", kExpm1);
  formulas.Add("log", kLog);
  formulas.Add("log1p", kLog1p);
  for (const char* name : {"clamp", "clamp_min", "clamp_max"}) {
    formulas.Add(name, [](const Site& s) {
      const Tile raised = s.has("min") ? Apply(kMax, {s("self"), s("min")}) : s("self");
      return s.has("max") ? Apply(kMin, {raised, s("max")}) : raised;
    });
  }
}

void AddActivations(Formulas& formulas) {
  formulas.Add("relu", kRelu);
  formulas.Add("tanh", kTanh);
  formulas.Add("sigmoid", kSigmoid);
  formulas.Add("silu", [](const Site& s) { return s("self") * Sigmoid(s("self")); });
  formulas.Add("gelu", [](const Site& s) { return s("self") * GeluGate(s); });
  formulas.Add("mish", [](const Site& s) { return s("self") * Tanh(Softplus(s("self"))); });
  formulas.Add("hardtanh",
               [](const Site& s) { return Clamp(s("self"), s("min_val"), s("max_val")); });
  formulas.Add("hardsigmoid", [](const Site& s) { return Clamp(s("self") + 3, 0, 6) / 6; });
  formulas.Add("hardswish",
               [](const Site& s) { return s("self") * Clamp(s("self") + 3, 0, 6) / 6; });
  formulas.Add("leaky_relu", [](const Site& s) {
    return Select(0 < s("self"), s("self"), s("self") * s("negative_slope"));
  });
  formulas.Add("elu", [](const Site& s) {
    const Tile below =
        Apply(kExpm1, {Scaled(s, "self", "input_scale")}) * (s.number("alpha") * s.number("scale"));
    return Select(0 < s("self"), Scaled(s, "self", "scale"), below);
  });
  formulas.Add("softplus", [](const Site& s) {
    const Tile x = Scaled(s, "self", "beta");
    return Select(s("threshold") < x, s("self"), Softplus(x) / s("beta"));
  });
}

void AddGradients(Formulas& formulas) {
  formulas.Add("threshold_backward", [](const Site& s) {
    return Apply(kZeroIfAtMost, {s("grad_output"), s("self"), s("threshold")});
  });
  formulas.Add("sigmoid_backward",
               [](const Site& s) { return s("grad_output") * (1 - s("output")) * s("output"); });
  formulas.Add("tanh_backward",
               [](const Site& s) { return s("grad_output") * (1 - s("output") * s("output")); });
  formulas.Add("silu_backward", [](const Site& s) {
    const Tile gate = Sigmoid(s("self"));
    return s("grad_output") * gate * MulAdd(s("self"), 1 - gate, 1);
  });
  formulas.Add("gelu_backward", GeluBackward);
  formulas.Add("elu_backward", EluBackward);
  formulas.Add("leaky_relu_backward", [](const Site& s) {
    return s("grad_output") * Select(0 < s("self"), 1, s("negative_slope"));
  });
  formulas.Add("hardtanh_backward", [](const Site& s) {
    return Select((s("min_val") < s("self")) * (s("self") < s("max_val")), s("grad_output"), 0);
  });
  formulas.Add("softplus_backward", [](const Site& s) {
    const Tile x = Scaled(s, "self", "beta");
    return s("grad_output") * Select(s("threshold") < x, 1, Sigmoid(x));
  });
}

void AddLogic(Formulas& formulas) {
  const auto add = [&](std::initializer_list<std::string_view> names, const Formula& formula) {
    for (const std::string_view name : names) formulas.AddForAnyDType(name, formula);
  };
  add({"lt.Tensor", "lt.Scalar"}, [](const Site& s) { return Self(s) < Rival(s); });
  add({"le.Tensor", "le.Scalar"}, [](const Site& s) { return Self(s) <= Rival(s); });
  add({"gt.Tensor", "gt.Scalar"}, [](const Site& s) { return Rival(s) < Self(s); });
  add({"ge.Tensor", "ge.Scalar"}, [](const Site& s) { return Rival(s) <= Self(s); });
  add({"eq.Tensor", "eq.Scalar"}, [](const Site& s) { return Equal(Self(s), Rival(s)); });
  add({"ne.Tensor", "ne.Scalar"}, [](const Site& s) { return Not(Equal(Self(s), Rival(s))); });
  add({"isfinite"}, [](const Site& s) { return Apply(kAbs, {s("self")}) < kInfinity; });
  add({"logical_not"}, [](const Site& s) { return Not(s("self")); });
  add({"logical_and"}, [](const Site& s) { return Not(Select(s("self"), s("other"), 0)) < 1; });
  add({"logical_or"}, [](const Site& s) { return Not(Select(s("self"), 1, s("other"))) < 1; });
  for (const char* name : {"where.self", "where.ScalarOther", "where.ScalarSelf", "where.Scalar"})
    formulas.Add(name, [](const Site& s) { return Select(s("condition"), s("self"), s("other")); });
  formulas.Add("masked_fill.Scalar",
               [](const Site& s) { return Select(s("mask"), s("value"), s("self")); });
  add({"_to_copy"}, [](const Site& s) {
    if (CategoryOf(s.results[0].dtype) == Category::kInteger) GiveUp("its result is an integer");
    return IsFloat(s.results[0].dtype) ? Apply(kCopy, {s("self")}) : Not(Not(s("self")));
  });
}

}  // namespace

void AddPointwiseLowerings(Lowerings& lowerings) {
  Formulas formulas(lowerings);
  AddArithmetic(formulas);
  AddActivations(formulas);
  AddGradients(formulas);
  AddLogic(formulas);
}

}  // namespace graphopt::tiles
