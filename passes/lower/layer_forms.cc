// Core ATen's forms of reductions, matmuls and norms.
#include "passes/lower/forms.h"

namespace graphopt {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Term Reduce(const FormCall& c, const char* op, const Term& x) {
  return x.Call(op, ReducedAxes(c), c.flag("keepdim"));
}

Arg LogSumExp(const FormCall& c) {
  const Term x = c["self"].Cast(std::max(c.result().dtype, DType::kFloat32));
  const Term peak = x.Call("amax", ReducedAxes(c), true);
  const Term shift = peak.Call("masked_fill.Scalar", peak.Call("isinf"), 0);
  const Term total = (x - shift).Call("exp").Call("sum.dim_IntList", ReducedAxes(c), true);
  return (total.Call("log") + shift).Reshape(c.result().shape);
}

Arg VectorNorm(const FormCall& c) {
  const double order = c.number("ord");
  const Term x = c["self"];
  if (order == 2 && IsFloat(x.type().dtype))
    return Reduce(c, "sum.dim_IntList", x * x).Call("sqrt");
  if (std::isinf(order)) return Reduce(c, order > 0 ? "amax" : "amin", x.Call("abs"));
  if (order == 0) return Reduce(c, "sum.dim_IntList", x.Call("ne.Scalar", 0));
  return Reduce(c, "sum.dim_IntList", x.Call("abs").Call("pow.Tensor_Scalar", order))
      .Call("pow.Tensor_Scalar", 1 / order);
}

Arg All(const FormCall& c) {
  Args args(c.args().begin(), c.args().end());
  args[0] = c["self"].Call("logical_not");
  return c.Emit("any" + c.op().name.substr(3), args).Call("logical_not").Cast(c.result().dtype);
}

Term Variance(const FormCall& c) {
  return c["self"].Call("var.correction", c["dim"], c["correction"], c["keepdim"]);
}

// A lane that is masked out altogether gives zeros.
Arg SafeSoftmax(const FormCall& c) {
  const Term x = c["self"].Cast(c.result().dtype);
  return x.Call("_softmax", c["dim"], false)
      .Where(x.Call("ne.Scalar", -kInfinity).Call("any.dim", c["dim"], true));
}

Term SumAlongDim(const FormCall& c, const Term& x) {
  return x.Call("sum.dim_IntList", ReducedAxes(c), true);
}

void AddReductions(FormTable& table) {
  table.Add("sum", [](const FormCall& c) {
    return c["self"].Call("sum.dim_IntList", ReducedAxes(c), false, c["dtype"]);
  });
  table.Add("max", [](const FormCall& c) { return Reduce(c, "amax", c["self"]); });
  table.Add("min", [](const FormCall& c) { return Reduce(c, "amin", c["self"]); });
  table.Add("all all.dim all.dims", All);
  table.AddFormula("logsumexp", LogSumExp);
  table.AddFormula("linalg_vector_norm", VectorNorm);
  table.AddFormula("std.correction", [](const FormCall& c) { return Variance(c).Call("sqrt"); });
  table.Add("var_mean.correction", [](const FormCall& c) {
    return Arg::List({Variance(c), Reduce(c, "mean.dim", c["self"])});
  });
  table.Add("_safe_softmax", SafeSoftmax);
  table.AddFormula("_softmax_backward_data", [](const FormCall& c) {
    const Term grad = c["grad_output"], output = c["output"];
    return output * (grad - SumAlongDim(c, grad * output));
  });
  table.AddFormula("_log_softmax_backward_data", [](const FormCall& c) {
    return c["grad_output"] - c["output"].Call("exp") * SumAlongDim(c, c["grad_output"]);
  });
}

// A `beta` of zero ignores the addend, even a NaN.
Form WithAddend(const char* matmul) {
  return [matmul](const FormCall& c) {
    const Term product = c.Emit(matmul, {c.args()[1], c.args()[2]}) * c["alpha"];
    return c.number("beta") == 0 ? product : product + c["self"] * c["beta"];
  };
}

void AddMatmuls(FormTable& table) {
  table.AddFormula("baddbmm", WithAddend("bmm"));
  table.AddFormula("addmm", WithAddend("mm"));
  table.Add("mv", [](const FormCall& c) {
    return c["self"].Call("mm", c["vec"].Call("unsqueeze", 1)).Reshape(c.result().shape);
  });
  table.Add("dot", [](const FormCall& c) {
    return c["self"].Call("unsqueeze", 0).Call("mv", c["tensor"]).Reshape({});
  });
}

// All but the channels, and how many elements they span.
std::pair<Arg, Size> SampleAxes(const Type& input) {
  Args axes;
  Size count = 1;
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (axis == 1) continue;
    axes.emplace_back(axis);
    count = count * input.shape[axis];
  }
  return {Arg::List(axes), count};
}

Arg UpdateStatistics(const FormCall& c) {
  if (!c.flag("training")) GiveUp("it updates nothing");
  Args results = c["input"]
                     .Call("_native_batch_norm_legit.no_stats", c["weight"], c["bias"], true,
                           c["momentum"], c["eps"])
                     .items();
  const Term variance = c["input"].Call("var.correction", SampleAxes(c.input()).first, 1);
  const double momentum = c.number("momentum");
  results.push_back(c["running_mean"] * (1 - momentum) + Term(c.builder(), results[1]) * momentum);
  results.push_back(c["running_var"] * (1 - momentum) + variance * momentum);
  return Arg::List(results);
}

// Leaves out the gradients that the call's `output_mask` does not ask for.
Arg Masked(const FormCall& c, Args gradients) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (c["output_mask"].items()[i] == Arg(false)) gradients[i] = Arg();
  }
  return Arg::List(gradients);
}

Arg BatchNormBackward(const FormCall& c) {
  const Type& input = c.tensor("input");
  const auto [axes, count] = SampleAxes(input);
  const auto spread = [&](const Term& vector) { return AlongChannels(vector, input); };
  const bool training = c.flag("train");
  const Term factor = training ? c["save_invstd"] : (c["running_var"] + c["eps"]).Call("rsqrt");
  const Term normed =
      (c["input"] - spread(c[training ? "save_mean" : "running_mean"])) * spread(factor);
  Term grad = c["grad_out"];
  const Term gain_grad = (grad * normed).Call("sum.dim_IntList", axes);
  const Term shift_grad = grad.Call("sum.dim_IntList", axes);
  if (training) grad = grad - spread(shift_grad / count) - normed * spread(gain_grad / count);
  return Masked(
      c, {grad * spread(c.has("weight") ? factor * c["weight"] : factor), gain_grad, shift_grad});
}

Arg NormalizedAxes(const FormCall& c) {
  const int rank = c.tensor("input").rank();
  return Arg::List(
      std::views::iota(rank - static_cast<int>(c["normalized_shape"].items().size()), rank));
}

Arg RmsNorm(const FormCall& c) {
  const Term x = c["input"];
  const double epsilon = x.type().dtype == DType::kFloat64 ? std::numeric_limits<double>::epsilon()
                                                           : std::numeric_limits<float>::epsilon();
  const Term power = (x * x).Call("mean.dim", NormalizedAxes(c), true);
  const Term factor = (power + (c.has("eps") ? c.number("eps") : epsilon)).Call("rsqrt");
  return Arg::List({c.has("weight") ? x * factor * c["weight"] : x * factor, factor});
}

// Of RMS norm, or of layer norm, which has a mean too.
Arg TrailingNormBackward(const FormCall& c) {
  const Term normed = (c.has("mean") ? c["input"] - c["mean"] : c["input"]) * c["rstd"];
  const Arg axes = NormalizedAxes(c);
  const int rows = normed.type().rank() - static_cast<int>(axes.items().size());
  const auto over_rows = [&](const Term& x) {
    return rows == 0 ? x.Call("clone")
                     : x.Call("sum.dim_IntList", Arg::List(std::views::iota(0, rows)));
  };
  Term grad = c.has("weight") ? c["grad_out"] * c["weight"] : c["grad_out"];
  const Term slope = (grad * normed).Call("mean.dim", axes, true);
  if (c.has("mean")) grad = grad - grad.Call("mean.dim", axes, true);
  Args gradients = {(grad - normed * slope) * c["rstd"], over_rows(c["grad_out"] * normed)};
  if (c.has("mean")) gradients.push_back(over_rows(c["grad_out"]));
  return Masked(c, gradients);
}

Term WithAffine(const FormCall& c, Term y, const std::function<Term(const Term&)>& spread) {
  if (c.has("weight")) y = y * spread(c["weight"]);
  return c.has("bias") ? y + spread(c["bias"]) : y;
}

Arg LayerNorm(const FormCall& c) {
  const Term mean = c["input"].Call("mean.dim", NormalizedAxes(c), true);
  const Term centred = c["input"] - mean;
  const Term factor =
      ((centred * centred).Call("mean.dim", NormalizedAxes(c), true) + c["eps"]).Call("rsqrt");
  return Arg::List({WithAffine(c, centred * factor, std::identity()), mean, factor});
}

Arg BatchNormOfStatistics(const FormCall& c) {
  const auto spread = [&](const Term& vector) { return AlongChannels(vector, c.tensor("input")); };
  const Term factor = (c["running_var"] + c["eps"]).Call("rsqrt");
  const Term y = WithAffine(c, (c["input"] - spread(c["running_mean"])) * spread(factor), spread);
  return Arg::List({y, Arg(), Arg()});
}

}  // namespace

void AddLayerForms(FormTable& table) {
  AddReductions(table);
  AddMatmuls(table);
  table.AddFormula("_native_batch_norm_legit_functional", UpdateStatistics);
  table.AddFormula("_native_batch_norm_legit_no_training", BatchNormOfStatistics);
  table.AddFormula("native_batch_norm_backward", BatchNormBackward);
  table.AddFormula("native_layer_norm", LayerNorm);
  table.AddFormula("_fused_rms_norm", RmsNorm);
  table.AddFormula("_fused_rms_norm_backward native_layer_norm_backward", TrailingNormBackward);
}

}  // namespace graphopt
