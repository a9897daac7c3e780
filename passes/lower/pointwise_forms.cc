// Core ATen's forms of pointwise ops, and of the ops that autograd calls for their gradients.
#include <numbers>

#include "ops/rules.h"
#include "passes/lower/forms.h"

namespace graphopt {
namespace {

Term Select(const Term& condition, const Arg& a, const Arg& b) {
  const char* overloads[] = {"where.Scalar", "where.ScalarSelf", "where.ScalarOther", "where.self"};
  const auto is_tensor = [&](const Arg& x) {
    return x.is<Ref>() && condition.builder().type(x.get<Ref>()).is_tensor();
  };
  return condition.Call(overloads[2 * is_tensor(a) + is_tensor(b)], a, b);
}

// An operand or a number, as a tensor of the result's dtype.
Term AsResult(const FormCall& c, std::string_view name) {
  return c.is_tensor(name) ? c[name].Cast(c.result().dtype) : c.Number(c[name], c.result().dtype);
}

// From the nearer end, so that both ends are exact.
Arg Lerp(const FormCall& c) {
  const Term start = c["self"], end = c["end"], span = end - start;
  const Term weight =
      c.is_tensor("weight") ? c["weight"] : c.Number(c["weight"], span.type().dtype);
  return Select(weight.Call("abs").Call("lt.Scalar", 0.5), start + span * weight,
                end - span * (1 - weight));
}

Arg NanToNum(const FormCall& c) {
  const Term x = c["self"];
  if (!IsFloat(x.type().dtype)) return x.Call("clone");
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const double largest = LargestFinite(x.type().dtype);
  const auto given = [&](const char* name, double otherwise) {
    return c.has(name) ? c.number(name) : otherwise;
  };
  const Term low = Select(x.Call("eq.Scalar", -kInfinity), given("neginf", -largest), x);
  const Term both = Select(x.Call("eq.Scalar", kInfinity), given("posinf", largest), low);
  return Select(x.Call("isnan"), given("nan", 0), both);
}

// In the tail 1 - erf(x) cancels to zero, so there it is Laplace's continued fraction.
Arg Erfc(const FormCall& c) {
  constexpr double kTail = 2, kUnderflow = 30;
  const DType dtype = std::max(c.result().dtype, DType::kFloat32);
  const Term x = c["self"].Cast(dtype), far = x.Call("clamp", kTail, kUnderflow);
  const Term square = far * far;
  const int depth = dtype == DType::kFloat64 ? 24 : 6;
  Term fraction = square + (2 * depth + 0.5);
  for (int n = depth; n > 0; --n)
    fraction = square + (2 * n - 1.5) - fraction.Call("reciprocal") * (n * (n - 0.5));
  const Term tail = far * std::numbers::inv_sqrtpi / fraction * (-square).Call("exp");
  return Select(x.Call("gt.Scalar", kTail), tail, 1 - x.Call("erf"));
}

void AddArithmetic(FormTable& table) {
  table.Add("where.Scalar where.ScalarSelf where.ScalarOther", [](const FormCall& c) {
    return c["condition"].Call("where.self", AsResult(c, "self"), AsResult(c, "other"));
  });
  table.Add("masked_fill.Scalar masked_fill.Tensor", [](const FormCall& c) {
    return c["mask"].Call("where.self", AsResult(c, "value"), c["self"]);
  });
  table.Add("clamp_min", [](const FormCall& c) { return c["self"].Call("clamp", c["min"]); });
  table.Add("clamp_max",
            [](const FormCall& c) { return c["self"].Call("clamp", Arg(), c["max"]); });
  table.Add("floor_divide", [](const FormCall& c) {
    return c["self"].Call("div.Tensor_mode", c["other"], "floor");
  });
  table.Add("remainder.Scalar_Tensor", [](const FormCall& c) {
    return AsResult(c, "self").Call("remainder.Tensor", c["other"]);
  });
  table.Add("bitwise_left_shift.Tensor",
            [](const FormCall& c) { return c["self"] * c.Emit("pow.Scalar", {2, c["other"]}); });
  table.Add("sgn", [](const FormCall& c) {
    if (CategoryOf(c.input().dtype) == Category::kComplex) GiveUp("its operand is complex");
    return c["self"].Call("sign");
  });
  table.Add("isfinite", [](const FormCall& c) {
    return c["self"].Call("isinf").Call("logical_or", c["self"].Call("isnan")).Call("logical_not");
  });
  table.Add("nan_to_num", NanToNum);
  table.AddFormula("exp2",
                   [](const FormCall& c) { return c.Emit("pow.Scalar", {2.0, c["self"]}); });
  table.AddFormula("erfc", Erfc);
  table.AddFormula("addcmul", [](const FormCall& c) {
    return c["self"] + c["tensor1"] * c["value"] * c["tensor2"];
  });
  table.AddFormula("addcdiv", [](const FormCall& c) {
    return c["self"] + c["tensor1"] * c["value"] / c["tensor2"];
  });
  table.AddFormula("prims.fma", [](const FormCall& c) { return c["a"] * c["b"] + c["c"]; });
  table.AddFormula("lerp.Scalar lerp.Tensor", Lerp);
}

Term HardSigmoid(const Term& x) { return (x + 3).Call("clamp", 0, 6) / 6; }

Arg Softplus(const FormCall& c) {
  const Term scaled = c["self"] * c["beta"];
  const Term soft = scaled.Call("relu") + (-scaled.Call("abs")).Call("exp").Call("log1p");
  return Select(scaled.Call("gt.Scalar", c["threshold"]), c["self"], soft / c["beta"]);
}

void AddActivations(FormTable& table) {
  table.Add("threshold", [](const FormCall& c) {
    return Select(c["self"].Call("le.Scalar", c["threshold"]), AsResult(c, "value"), c["self"]);
  });
  table.Add("celu", [](const FormCall& c) {
    return c["self"].Call("elu", c["alpha"], 1, 1 / c.number("alpha"));
  });
  table.AddFormula("hardsigmoid", [](const FormCall& c) { return HardSigmoid(c["self"]); });
  table.AddFormula("hardswish",
                   [](const FormCall& c) { return c["self"] * HardSigmoid(c["self"]); });
  table.AddFormula("silu", [](const FormCall& c) { return c["self"] * c["self"].Call("sigmoid"); });
  table.AddFormula("mish", [](const FormCall& c) {
    return c["self"] * c["self"].Call("softplus").Call("tanh");
  });
  table.AddFormula("softplus", Softplus);
}

// GELU is x times the normal distribution function, or times an approximation of it by tanh.
constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi, kGeluCubic = 0.044715;

Term GeluGate(const FormCall& c) {
  const Term x = c["self"];
  // One plus a tanh would cancel in the lower tail.
  if (c.text("approximate") == "tanh")
    return ((x + x * x * x * kGeluCubic) * (2 * kGeluScale)).Call("sigmoid");
  return ((x / std::numbers::sqrt2).Call("erf") + 1) * 0.5;
}

Arg GeluBackward(const FormCall& c) {
  const Term x = c["self"], gate = GeluGate(c);
  const Term slope = c.text("approximate") == "tanh"
                         ? gate * (1 - gate) * (x * x * (3 * kGeluCubic) + 1) * (2 * kGeluScale)
                         : (x * x * -0.5).Call("exp") * (kGeluScale / 2);
  return c["grad_output"] * (gate + x * slope);
}

Arg EluBackward(const FormCall& c) {
  const Term x = c["self_or_result"], grad = c["grad_output"];
  const double floor = c.number("alpha") * c.number("scale");
  const Term slope = c.flag("is_result") ? x + floor : (x * c["input_scale"]).Call("exp") * floor;
  return Select(x.Call("gt.Scalar", 0), grad * c["scale"], grad * c["input_scale"] * slope);
}

void AddGradients(FormTable& table) {
  table.AddFormula("sigmoid_backward", [](const FormCall& c) {
    return c["grad_output"] * (1 - c["output"]) * c["output"];
  });
  table.AddFormula("tanh_backward", [](const FormCall& c) {
    return c["grad_output"] * (1 - c["output"] * c["output"]);
  });
  table.AddFormula("silu_backward", [](const FormCall& c) {
    const Term gate = c["self"].Call("sigmoid");
    return c["grad_output"] * gate * (c["self"] * (1 - gate) + 1);
  });
  table.AddFormula("gelu_backward", GeluBackward);
  table.AddFormula("threshold_backward", [](const FormCall& c) {
    return Select(c["self"].Call("le.Scalar", c["threshold"]), 0, c["grad_output"]);
  });
  table.AddFormula("leaky_relu_backward", [](const FormCall& c) {
    const Term grad = c["grad_output"];
    return Select(c["self"].Call("gt.Scalar", 0), grad, grad * c["negative_slope"]);
  });
  table.AddFormula("hardtanh_backward", [](const FormCall& c) {
    const Term is_low = c["self"].Call("le.Scalar", c["min_val"]);
    return Select(is_low.Call("logical_or", c["self"].Call("ge.Scalar", c["max_val"])), 0,
                  c["grad_output"]);
  });
  table.AddFormula("elu_backward", EluBackward);
  table.AddFormula("softplus_backward", [](const FormCall& c) {
    const Term scaled = c["self"] * c["beta"], grad = c["grad_output"];
    return Select(scaled.Call("gt.Scalar", c["threshold"]), grad, grad * scaled.Call("sigmoid"));
  });
  table.AddFormula("native_dropout_backward", [](const FormCall& c) {
    const Term grad = c["grad_output"];
    return grad * (c["mask"].Cast(grad.type().dtype) * c["scale"]);
  });
}

}  // namespace

void AddPointwiseForms(FormTable& table) {
  AddArithmetic(table);
  AddActivations(table);
  AddGradients(table);
  table.AddFormula("gelu", [](const FormCall& c) { return c["self"] * GeluGate(c); });
}

}  // namespace graphopt
