// Norms over the last axes: layer norm and RMS norm.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/norms.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

std::vector<int> NormalizedAxes(const Invocation& call) {
  const Shape &input = call.tensor("input").shape, normalized = call.sizes("normalized_shape");
  const int rank = static_cast<int>(input.size());
  const int first = rank - static_cast<int>(normalized.size());
  bool fits = first >= 0 && first < rank;
  for (int axis = first; fits && axis < rank; ++axis) {
    fits = AssumeEqual(input[axis], normalized[axis - first]);
  }
  if (!fits) Fail("the input {} does not end in {}", ToString(input), ToString(normalized));
  CheckNormOperands(call, {"weight", "bias"}, normalized);
  return AxisRange(first, rank);
}

Results NativeLayerNormType(const Invocation& call) {
  const Type& input = call.tensor("input");
  Shape reduced = input.shape;
  for (const int axis : NormalizedAxes(call)) reduced[axis] = 1;
  const Type statistic = call.Fresh(StatisticsDType(call), std::move(reduced));
  return {call.Fresh(input.dtype, input.shape), statistic, statistic};
}

void NativeLayerNorm(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = NormalizedAxes(call);
  const int64_t length = CountElements(call.integers("normalized_shape"));
  const Elements weight = ReadOr(call, "weight", length, 1), bias = ReadOr(call, "bias", length, 0);
  Lanes lanes = ReadLanes(call.data("input"), axes);
  Elements means, inverse_deviations;
  for (Elements& lane : lanes) {
    means.push_back(Mean(lane));
    inverse_deviations.push_back(1 / std::sqrt(Variance(lane) + call.number("eps")));
    Standardize(lane, means.back(), inverse_deviations.back());
    for (int64_t i = 0; i < length; ++i) lane[i] = lane[i] * weight[i] + bias[i];
  }
  WriteLanes(results[0], axes, lanes);
  results[1].Write(means);
  results[2].Write(inverse_deviations);
}

Results BackwardType(const Invocation& call) {
  NormalizedAxes(call);
  CheckShape(call, "grad_out", call.tensor("input").shape);
  const auto gradient_of = [&](const char* name) {
    if (!call.has(name)) return Type{.kind = Type::Kind::kNone};
    return call.Fresh(call.tensor(name).dtype, call.tensor(name).shape);
  };
  Results results = {gradient_of("input"), gradient_of("weight"), gradient_of("bias")};
  results.resize(*call.op().schema.result_count);
  return MaskResults(call, std::move(results));
}

// For second derivatives. The statistics keep their values, and get the slopes that they have as
// functions of the input.
Arg BackwardStepwise(Builder& builder, const Invocation& call) {
  const std::vector<int> axes = NormalizedAxes(call);
  const auto get = [&](const char* name) { return AtLeastFloat32({builder, call[name]}); };
  const auto slope_of_mean = [&](const Term& x) {
    const Term mean = x.Call("mean.dim", Arg::List(axes), true);
    return mean - mean.Call("detach");
  };
  const Term grad = get("grad_out"),
             centered = get("input") - get("mean") - slope_of_mean(get("input"));
  const Term scale = get("rstd") - get("rstd").Call("pow.Tensor_Scalar", 3) / 2 *
                                       slope_of_mean(centered * centered);
  const Term standardized = centered * scale;
  const auto over_lanes = [&](const Term& x) {
    return axes.front() == 0 ? x.Call("clone")
                             : x.Call("sum.dim_IntList", Arg::List(AxisRange(0, axes.front())));
  };
  const Term weighted = call.has("weight") ? grad * call["weight"] : grad;
  return MaskedAs(BackwardType(call), {UnstandardizedGradient(weighted, standardized, scale, axes),
                                       over_lanes(grad * standardized), over_lanes(grad)});
}

void BackwardKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = NormalizedAxes(call);
  const int64_t length = CountElements(call.integers("normalized_shape"));
  const Elements weight = ReadOr(call, "weight", length, 1);
  const Elements means = call.data("mean").Read(), inverse_deviations = call.data("rstd").Read();
  Lanes lanes = ReadLanes(call.data("input"), axes), grads = ReadLanes(call.data("grad_out"), axes);
  Elements weight_grad(length), bias_grad(length);
  for (size_t row = 0; row < lanes.size(); ++row) {
    Elements &lane = lanes[row], &grad = grads.at(row);
    Standardize(lane, means.at(row), inverse_deviations.at(row));
    for (int64_t i = 0; i < length; ++i) {
      weight_grad[i] += grad.at(i) * lane[i];
      bias_grad[i] += grad[i];
      grad[i] *= weight[i];
    }
    UnstandardizeGradient(grad, lane, inverse_deviations[row]);
  }
  if (IsWanted(results[0])) WriteLanes(results[0], axes, grads);
  WriteIfWanted(results[1], weight_grad);
  WriteIfWanted(results[2], bias_grad);
}

Arg LayerNormGradients(const Pullback& p) {
  return p.grad().Call("native_layer_norm_backward", p["input"], p["normalized_shape"], p.result(1),
                       p.result(2), p["weight"], p["bias"],
                       p.OutputMask({"input", "weight", "bias"}));
}

// A separate affine would promote what the fused op refuses.
void RequireFittingAffine(const Invocation& call) {
  const auto dtype_of = [&](const char* name, const char* otherwise) {
    return AutocastDType(call.op(), call.mode(), call.tensor(call.has(name) ? name : otherwise));
  };
  const DType input = dtype_of("input", "input"), affine = dtype_of("weight", "bias");
  const bool is_mixed_precision =
      call.input().device == "cpu" && ByteWidth(input) == 2 && affine == DType::kFloat32;
  if (affine != dtype_of("bias", "weight") || (affine != input && !is_mixed_precision))
    GiveUp("its weights do not have its input's dtype");
}

Arg BatchLayerNorm(Builder& builder, const Siblings& siblings) {
  const auto normalize = [&](const Arg& x, const Arg& weight, const Arg& bias) {
    return builder.Emit("layer_norm",
                        {x, siblings["normalized_shape"], weight, bias, siblings["eps"]});
  };
  const auto differs = [&](const char* name) {
    return siblings.has(name) && !siblings.shared(name);
  };
  if (!differs("weight") && !differs("bias")) {
    return normalize(siblings.Stacked("input"), siblings["weight"], siblings["bias"]);
  }
  RequireFittingAffine(siblings);
  // The fused op rounds only once, so a 16-bit input stays in float32 until its affine is applied.
  const Type& input = siblings.tensor("input");
  const Arg stacked = SharedOrStacked(builder, siblings, "input", input.rank());
  Arg y = normalize(builder.Cast(stacked, std::max(input.dtype, DType::kFloat32)), {}, {});
  const Arg weight = SharedOrStacked(builder, siblings, "weight", input.rank());
  const Arg bias = SharedOrStacked(builder, siblings, "bias", input.rank());
  y = bias.is_none()     ? builder.Emit("mul.Tensor", {y, weight})
      : weight.is_none() ? builder.Emit("add.Tensor", {y, bias})
                         : builder.Emit("addcmul", {bias, y, weight});
  return builder.Cast(y, AutocastDType(siblings.op(), siblings.mode(), input));
}

Arg BatchRmsNorm(Builder& builder, const Siblings& siblings) {
  const auto normalize = [&](const Arg& x, const Arg& weight) {
    const Arg y = EmitWith(builder, siblings, {{"input", x}, {"weight", weight}});
    return y.is_sequence() ? y.items().front() : y;
  };
  if (siblings.shared("weight")) return normalize(siblings.Stacked("input"), siblings["weight"]);
  const Type& input = siblings.tensor("input");
  const Arg stacked = SharedOrStacked(builder, siblings, "input", input.rank());
  const Arg wide = builder.Cast(stacked, std::max(input.dtype, DType::kFloat32));
  const Arg y = normalize(wide, {});
  const Arg weight = StackedToRank(builder, siblings, "weight", input.rank());
  return builder.Cast(builder.Emit("mul.Tensor", {y, weight}),
                      AutocastDType(siblings.op(), siblings.mode(), input));
}

double RmsEpsilon(const Invocation& call) {
  if (call.has("eps")) return call.number("eps");
  return call.tensor("input").dtype == DType::kFloat64 ? std::numeric_limits<double>::epsilon()
                                                       : std::numeric_limits<float>::epsilon();
}

bool RunsFusedRmsNorm(const Scope& scope, const Arg& x, const Arg& weight) {
  const Type& input = scope.tensor(x);
  return input.device.starts_with("cuda") && IsFloat(input.dtype) && !SuggestsChannelsLast(input) &&
         (weight.is_none() || scope.tensor(weight).dtype == input.dtype);
}

Results FusedRmsNormType(const Invocation& call) {
  if (!RunsFusedRmsNorm(call.scope(), call["input"], call["weight"]))
    GiveUp("PyTorch has no fused kernel for these operands");
  Results results = NativeLayerNormType(call);
  results.pop_back();
  return results;
}

void FusedRmsNorm(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = NormalizedAxes(call);
  const int64_t length = CountElements(call.integers("normalized_shape"));
  const Elements weight = ReadOr(call, "weight", length, 1);
  Lanes lanes = ReadLanes(call.data("input"), axes);
  Elements factors;
  for (Elements& lane : lanes) {
    const double power = Dot(lane, lane) / static_cast<double>(length);
    factors.push_back(1 / std::sqrt(power + RmsEpsilon(call)));
    for (int64_t i = 0; i < length; ++i) lane[i] *= factors.back() * weight[i];
  }
  WriteLanes(results[0], axes, lanes);
  results[1].Write(factors);
}

void FusedRmsNormBackward(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = NormalizedAxes(call);
  const int64_t length = CountElements(call.integers("normalized_shape"));
  const Elements weight = ReadOr(call, "weight", length, 1), factors = call.data("rstd").Read();
  Lanes lanes = ReadLanes(call.data("input"), axes), grads = ReadLanes(call.data("grad_out"), axes);
  Elements weight_grad(length);
  for (size_t row = 0; row < lanes.size(); ++row) {
    Elements &lane = lanes[row], &grad = grads.at(row);
    Standardize(lane, 0, factors.at(row));
    for (int64_t i = 0; i < length; ++i) {
      weight_grad[i] += grad.at(i) * lane[i];
      grad[i] *= weight[i];
    }
    const double slope = Dot(grad, lane) / static_cast<double>(length);
    for (int64_t i = 0; i < length; ++i) grad[i] = (grad[i] - slope * lane[i]) * factors[row];
  }
  if (IsWanted(results[0])) WriteLanes(results[0], axes, grads);
  WriteIfWanted(results[1], weight_grad);
}

void AddFusedRmsNorm(OpTable& table, const Op& layer_norm_backward) {
  table
      .Add(
          "aten._fused_rms_norm(Tensor input, int[] normalized_shape, Tensor? weight, "
          "float? eps) -> (Tensor, Tensor)")
      .Typed(FusedRmsNormType, StrideUse::kChannelsLast)
      .Evaluated(FusedRmsNorm)
      .WithOverhead(2)
      .Batched(Family::kLayerNorm, BatchRmsNorm)
      .Is(Trait::kCopiesStrided)
      .Differentiable(1)
      .Derived("input weight", [](const Pullback& p) {
        return p.grad().Call("_fused_rms_norm_backward", p["input"], p["normalized_shape"],
                             p.result(1), p["weight"], p.OutputMask({"input", "weight"}));
      });
  AddLike(table, layer_norm_backward,
          "aten._fused_rms_norm_backward(Tensor grad_out, Tensor input, int[] normalized_shape, "
          "Tensor rstd, Tensor? weight, bool[2] output_mask) -> (Tensor, Tensor)")
      .Evaluated(FusedRmsNormBackward)
      .RoundedAs({});  // It has no mean to take off.
}

Arg LowerRmsNorm(Builder& builder, const Invocation& call) {
  const std::vector<int> axes = NormalizedAxes(call);
  const Arg given = CastAsAutocast(builder, call, "input");
  const Arg weight = CastAsAutocast(builder, call, "weight");
  if (RunsFusedRmsNorm(builder, given, weight)) {
    return builder.Emit("_fused_rms_norm", {given, call["normalized_shape"], weight, call["eps"]})
        .items()
        .front();
  }
  const Type& input = builder.tensor(given);
  if (input.device != "cpu" && !input.device.starts_with("cuda"))
    GiveUp("rms_norm may have a kernel of its own on {}", input.device);
  const Arg x = builder.Cast(given, std::max(input.dtype, DType::kFloat32));
  const Arg power =
      builder.Emit("mean.dim", {builder.Emit("pow.Tensor_Scalar", {x, 2}), Arg::List(axes), true});
  const Arg padded =
      builder.Emit("add.Tensor", {power, call.has("eps") ? call["eps"] : RmsEpsilon(call)});
  Arg y = builder.Emit("mul.Tensor", {x, builder.Emit("rsqrt", {padded})});
  if (call.has("weight")) y = builder.Emit("mul.Tensor", {y, weight});
  y = builder.Cast(y, input.dtype);
  Type wanted = builder.tensor(y);
  wanted.strides = SuggestedStrides(wanted.shape, input);
  if (SameStrides(builder.tensor(y), wanted)) return y;
  const char* channels_last = input.rank() == 4 ? "channels_last" : "channels_last_3d";
  return builder.Emit("clone", {y, Arg::MemoryFormat(wanted.is_contiguous() ? "contiguous_format"
                                                                            : channels_last)});
}

}  // namespace

void AddLayerNormOps(OpTable& table) {
  table
      .Add(
          "aten.native_layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight, "
          "Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)")
      .Typed(NativeLayerNormType, StrideUse::kIgnored)
      .Evaluated(NativeLayerNorm)
      .Is(Trait::kCopiesStrided)
      .UnderAutocast(Autocast::kFloat32OnGpu)
      .Differentiable(1)
      .Derived("input weight bias", LayerNormGradients);
  Op& backward = table.Add(
      "aten.native_layer_norm_backward(Tensor grad_out, Tensor input, "
      "SymInt[] normalized_shape, Tensor mean, Tensor rstd, Tensor? weight, Tensor? bias, "
      "bool[3] output_mask) -> (Tensor, Tensor, Tensor)");
  backward.Typed(BackwardType, StrideUse::kIgnored)
      .Evaluated(BackwardKernel)
      .ToleratesRounding({"grad_out", "input"})
      .RoundedAs([](Builder& builder, const Invocation& call) {
        return WithCenteredInput(builder, call, "mean", call.tensor("mean").shape);
      });

  table
      .Add(
          "aten.layer_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
          "Tensor? bias=None, float eps=1e-05, bool cudnn_enable=True) -> Tensor")
      .Spelled("torch.nn.functional.layer_norm")
      .Typed(
          [](const Invocation& call) {
            NormalizedAxes(call);
            return Results{call.Fresh(call.input().dtype, call.input().shape)};
          },
          StrideUse::kIgnored)
      .LoweredAs([](Builder& builder, const Invocation& call) {
        const Args args(call.args().begin(), call.args().end() - 1);
        return builder.Emit("native_layer_norm", args).items().front();
      })
      .WithOverhead(2)
      .Batched(Family::kLayerNorm, BatchLayerNorm)
      .Is(Trait::kCopiesStrided)
      .UnderAutocast(Autocast::kFloat32OnGpu);

  table
      .Add(
          "aten.rms_norm(Tensor input, SymInt[] normalized_shape, Tensor? weight=None, "
          "float? eps=None) -> Tensor")
      .Spelled("torch.nn.functional.rms_norm")
      .LoweredAs(LowerRmsNorm)
      .WithOverhead(2)
      .Batched(Family::kLayerNorm, BatchRmsNorm)
      .Is(Trait::kCopiesStrided)
      .Strides(StrideUse::kPropagated)
      .UnderAutocast(Autocast::kFloat32OnGpu);
  AddFusedRmsNorm(table, backward);
  backward.TrainedAs(
      BackwardStepwise);  // Last, since the entries that copy it take other operands.
}

}  // namespace graphopt
