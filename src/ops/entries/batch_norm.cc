// Batch norm and instance norm. Several of their forms update their running statistics although
// their schemas declare no write.
#include <cmath>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/norms.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

constexpr auto kRunning = {"running_mean", "running_var"};

// All but the channels.
std::vector<int> SampleAxes(const Invocation& call) {
  std::vector<int> axes = AxisRange(0, call.tensor("input").rank());
  if (axes.size() < 2) Fail("the input must have a batch axis and a channel axis");
  axes.erase(axes.begin() + 1);
  return axes;
}

Type OutputType(const Invocation& call) {
  SampleAxes(call);
  const Type& input = call.tensor("input");
  CheckNormOperands(call, {"weight", "bias", "running_mean", "running_var"}, {input.shape[1]});
  Type output = call.Fresh(input.dtype, input.shape);
  if (!input.is_contiguous()) output.strides = SuggestedStrides(input.shape, input);
  if (input.device != "cpu" && !SameStrides(input, output)) {
    GiveUp("the strides depend on which kernel the GPU chooses");
  }
  return output;
}

Results NativeType(const Invocation& call) {
  Type output = OutputType(call);
  const bool training = call.flag("training");
  if (!training && !(call.has("running_mean") && call.has("running_var"))) {
    Fail("it needs running statistics unless it is training");
  }
  const Size kept = training || output.device != "cpu" ? output.shape[1] : 0;
  const Type statistic = call.Fresh(StatisticsDType(call), {kept});
  return {std::move(output), statistic, statistic};
}

// Fills in the first three results, and returns the new running means and variances.
Lanes Normalize(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = SampleAxes(call);
  Lanes lanes = ReadLanes(call.data("input"), axes);
  const int64_t channels = std::ssize(lanes);
  const Elements weight = ReadOr(call, "weight", channels, 1);
  const Elements bias = ReadOr(call, "bias", channels, 0);
  Elements running_mean = ReadOr(call, "running_mean", channels, 0);
  Elements running_var = ReadOr(call, "running_var", channels, 1);
  const bool training = call.flag("training");
  const double momentum = call.number("momentum");
  Elements means, inverse_deviations;
  for (int64_t c = 0; c < channels; ++c) {
    means.push_back(training ? Mean(lanes[c]) : running_mean[c]);
    const double variance = training ? Variance(lanes[c]) : running_var[c];
    inverse_deviations.push_back(1 / std::sqrt(variance + call.number("eps")));
    if (training) {
      running_mean[c] = std::lerp(running_mean[c], means[c], momentum);
      running_var[c] = std::lerp(running_var[c], Variance(lanes[c], /*correction=*/1), momentum);
    }
    Standardize(lanes[c], means[c], inverse_deviations[c]);
    for (double& x : lanes[c]) x = x * weight[c] + bias[c];
  }
  WriteLanes(results[0], axes, lanes);
  results[1].Write(means);
  results[2].Write(inverse_deviations);
  return {running_mean, running_var};
}

void NormalizeAndUpdate(const Evaluation& call, absl::Span<Tensor> results) {
  const Lanes running = Normalize(call, results);
  if (!call.flag("training")) return;
  for (auto next = running.begin(); const char* name : kRunning) {
    if (call.has(name)) call.data(name).Write(*next);
    ++next;
  }
}

void WritesStatistics(const Invocation& call, Effects& effects) {
  for (const char* name : kRunning) {
    if (call.has(name)) effects.writes.push_back(call[name].get<Ref>().index);
  }
}

void WritesStatisticsInTraining(const Invocation& call, Effects& effects) {
  // Where the schema does declare the write, it does so always, and suggests an alias too.
  effects.writes.clear();
  effects.aliases.clear();
  if (call.flag("training")) WritesStatistics(call, effects);
}

Results BackwardType(const Invocation& call) {
  Type input_grad = OutputType(call);
  CheckShape(call, "grad_out", input_grad.shape);
  const DType dtype = call.has("weight") ? call.tensor("weight").dtype : StatisticsDType(call);
  const Type channel_grad = call.Fresh(dtype, {input_grad.shape[1]});
  return MaskResults(call, {std::move(input_grad), channel_grad, channel_grad});
}

void Backward(const Evaluation& call, absl::Span<Tensor> results) {
  const std::vector<int> axes = SampleAxes(call);
  Lanes lanes = ReadLanes(call.data("input"), axes), grads = ReadLanes(call.data("grad_out"), axes);
  const bool training = call.flag("train");
  const Elements weight = ReadOr(call, "weight", std::ssize(lanes), 1);
  const Elements means = call.data(training ? "save_mean" : "running_mean").Read();
  const Elements spreads = call.data(training ? "save_invstd" : "running_var").Read();
  Elements weight_grad, bias_grad;
  for (size_t c = 0; c < lanes.size(); ++c) {
    const double inverse_deviation =
        training ? spreads.at(c) : 1 / std::sqrt(spreads.at(c) + call.number("eps"));
    Standardize(lanes[c], means.at(c), inverse_deviation);
    weight_grad.push_back(Dot(grads.at(c), lanes[c]));
    bias_grad.push_back(Sum(grads[c]));
    if (training) UnstandardizeGradient(grads[c], lanes[c], 1);
    for (double& grad : grads[c]) grad *= weight[c] * inverse_deviation;
  }
  if (IsWanted(results[0])) WriteLanes(results[0], axes, grads);
  WriteIfWanted(results[1], weight_grad);
  WriteIfWanted(results[2], bias_grad);
}

Arg BatchNormGradients(const Pullback& p) {
  const bool training = p.flag("training");
  const auto unless_training = [&](const char* name) { return training ? Arg() : p[name]; };
  return p.grad().Call("native_batch_norm_backward", p["input"], p["weight"],
                       unless_training("running_mean"), unless_training("running_var"), p.result(1),
                       p.result(2), training, p["eps"], p.OutputMask({"input", "weight", "bias"}));
}

Arg CenterBackward(Builder& builder, const Invocation& call) {
  Shape channels = call.tensor("input").shape;
  for (const int axis : SampleAxes(call)) channels[axis] = 1;
  return WithCenteredInput(builder, call, call.flag("train") ? "save_mean" : "running_mean",
                           channels);
}

Arg UpdateByCopying(Builder& builder, const Invocation& call) {
  const Term input(builder, call["input"]);
  const Arg &weight = call["weight"], &bias = call["bias"], &momentum = call["momentum"];
  const Arg &mean = call["running_mean"], &variance = call["running_var"], &eps = call["eps"];
  if (!call.flag("training")) {
    return input.Call("_native_batch_norm_legit_no_training", weight, bias, mean, variance,
                      momentum, eps);
  }
  if (mean.is_none() && variance.is_none()) {
    return input.Call("_native_batch_norm_legit.no_stats", weight, bias, true, momentum, eps);
  }
  if (mean.is_none() || variance.is_none()) GiveUp("it has only one of the running statistics");
  const Args results = input
                           .Call("_native_batch_norm_legit_functional", weight, bias, mean,
                                 variance, true, momentum, eps)
                           .items();
  builder.Emit("copy_", {mean, results[3]});
  builder.Emit("copy_", {variance, results[4]});
  return Arg::List({results[0], results[1], results[2]});
}

// AOTAutograd would choose a form that declares its write. But under autograd that write would
// invalidate the statistics that an earlier call of the same module has saved.
Arg CallNative(Builder& builder, const Invocation& call) {
  if (call.input().numel() == 0) GiveUp("native_batch_norm refuses an empty input");
  const Args args(call.args().begin(), call.args().end() - 1);
  return builder.Emit("native_batch_norm", args).items().front();
}

void RequireElements(const Invocation& call) {
  if (!SurelyLessEqual(1, call.input().numel()))
    GiveUp("its input may be empty, which native_batch_norm refuses");
}

Arg LowerBatchNorm(Builder& builder, const Invocation& call) {
  RequireElements(call);
  return CallNative(builder, call);
}

// The statistics are updated in a concatenated copy, which is then handed back.
Arg BatchBatchNorm(Builder& builder, const Siblings& siblings) {
  const Shape channels = LengthsOf(siblings, "input", 1);
  const bool updates = !EffectsOf(siblings).writes.empty();
  if (updates) RequireElements(siblings);
  for (const char* name : kRunning) {
    // Another call may have saved them for its backward, which a visible write would invalidate.
    if (updates && !(siblings.has(name) && siblings.AreOnlyReaders(name)))
      GiveUp("another call uses its running statistics");
  }
  Args args(siblings.args().begin(), siblings.args().end());
  for (const auto& [name, axis] : siblings.op().batch_varying)
    args[siblings.op().schema.Find(name)] = siblings.Concatenated(name, *axis);
  if (!updates) return SplitAmong(builder, builder.Emit(siblings.op(), args), 1, channels);

  args.pop_back();
  const Args results = builder.Emit("_native_batch_norm_legit_functional", args).items();
  Args buffers = siblings.Each("running_mean");
  std::ranges::copy(siblings.Each("running_var"), std::back_inserter(buffers));
  Shape lengths = channels;
  lengths.insert(lengths.end(), channels.begin(), channels.end());
  const Arg updated = builder.Emit("cat", {Arg::List({results[3], results[4]}), 0});
  builder.Emit(
      "_foreach_copy_",
      {Arg::List(buffers), builder.Emit("split_with_sizes", {updated, Arg::List(lengths), 0})});
  return SplitAmong(builder, results[0], 1, channels);
}

// Each channel of each sample is a channel of one batch norm.
Arg InstanceNorm(Builder& builder, const Invocation& call) {
  const Shape shape = call.tensor("input").shape;
  if (shape.size() < 3) GiveUp("the input has no axes to normalize along");
  CheckNormOperands(call, {"weight", "bias", "running_mean", "running_var"}, {shape[1]});
  // That would raise on an empty batch, which a group norm takes.
  if (!SurelyLessEqual(1, shape[0]) && shape[1].is_constant() && !call.has("running_mean")) {
    return Contiguous({builder, call["input"]})
        .Call("group_norm", shape[1], call["weight"], call["bias"], call["eps"])
        .Cast(call.input().dtype);
  }
  Args args(call.args().begin(), call.args().end());
  args[0] = Contiguous({builder, args[0]})
                .Reshape({1, shape[0] * shape[1], Product(Shape(shape.begin() + 2, shape.end()))});
  for (Arg& each : absl::MakeSpan(args).subspan(1, 4)) {
    if (!each.is_none()) each = builder.Emit("repeat", {each, Arg::List({shape[0]})});
  }
  const Arg output = builder.Emit("batch_norm", args);
  for (const char* name : kRunning) {
    if (!call.has(name) || !call.flag("use_input_stats")) continue;
    const Term updated =
        Term(builder, args[call.op().schema.Find(name)]).Reshape({shape[0], shape[1]});
    builder.Emit("copy_", {call[name], updated.Call("mean.dim", Arg::List({0}))});
  }
  return builder.Reshape(output, shape);
}

// Statistics need more than one sample: along the axes from `first` on, other than the channels.
bool HasSeveralSamples(const Invocation& call, int first) {
  Shape samples;
  for (const int axis : SampleAxes(call)) {
    if (axis >= first) samples.push_back(call.input().shape[axis]);
  }
  return AssumeSeveralElements(samples);
}

void AddNativeForms(OpTable& table) {
  const auto schema = [](std::string_view name, std::string_view middle,
                         std::string_view returned = "(Tensor, Tensor, Tensor)") {
    return fmt::format(
        "aten.{}(Tensor input, Tensor? weight, Tensor? bias, {}, float momentum, float eps) -> {}",
        name, middle, returned);
  };
  Op& native = table
                   .Add(schema("native_batch_norm",
                               "Tensor? running_mean, Tensor? running_var, bool training"))
                   .Typed(NativeType, StrideUse::kPropagated)
                   .Evaluated(NormalizeAndUpdate)
                   .Is(Trait::kCopiesStrided)
                   .WithEffects(WritesStatisticsInTraining)
                   .Differentiable(1, {"input", "weight", "bias"})
                   .Derived("input weight bias", BatchNormGradients);
  AddLike(table, native,
          schema("_native_batch_norm_legit",
                 "Tensor(a!) running_mean, Tensor(b!) running_var, bool training"))
      .TrainedAs(UpdateByCopying);
  AddLike(table, native, schema("_native_batch_norm_legit.no_stats", "bool training"));
  AddLike(
      table, native,
      schema("_native_batch_norm_legit_no_training", "Tensor running_mean, Tensor running_var"));
  native.TrainedAs(UpdateByCopying);
  table
      .Add(schema("_native_batch_norm_legit_functional",
                  "Tensor running_mean, Tensor running_var, bool training",
                  "(Tensor, Tensor, Tensor, Tensor, Tensor)"))
      .WithOverhead(4.5)
      .Is(Trait::kCopiesStrided)
      .Typed(
          [](const Invocation& call) {
            Results results = NativeType(call);
            for (const char* name : kRunning) {
              results.push_back(call.Fresh(call.tensor(name).dtype, call.tensor(name).shape));
            }
            return results;
          },
          StrideUse::kPropagated)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        const Lanes running = Normalize(call, results);
        results[3].Write(running[0]);
        results[4].Write(running[1]);
      })
      .Differentiable(1, {"input", "weight", "bias"})
      .Derived("input weight bias", BatchNormGradients);

  table
      .Add(
          "aten.native_batch_norm_backward(Tensor grad_out, Tensor input, Tensor? weight, "
          "Tensor? running_mean, Tensor? running_var, Tensor? save_mean, Tensor? save_invstd, "
          "bool train, float eps, bool[3] output_mask) -> (Tensor, Tensor, Tensor)")
      .Typed(BackwardType, StrideUse::kPropagated)
      .Evaluated(Backward)
      .ToleratesRounding({"grad_out", "input"})
      .RoundedAs(CenterBackward);
}

}  // namespace

void AddBatchNormOps(OpTable& table) {
  AddNativeForms(table);

  // The spellings' last parameter is not PyTorch's: it supplies an argument that has no default.
  table
      .Add(
          "aten.batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, "
          "Tensor? running_var, bool training, float momentum, float eps, bool cudnn_enabled) -> "
          "Tensor")
      .Spelled("torch.nn.functional.batch_norm",
               "Tensor input, Tensor? running_mean, Tensor? running_var, Tensor? weight=None, "
               "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-05, *, "
               "bool cudnn_enabled=True")
      .CheckedInPython([](const Invocation& call) {
        const double eps = call["eps"].is<Ref>() ? 1 : call.number("eps");
        return call.flag("training") ? eps > 0 && HasSeveralSamples(call, 0) : eps >= 0;
      })
      .Typed([](const Invocation& call) { return Results{NativeType(call).front()}; },
             StrideUse::kPropagated)
      .WithEffects(WritesStatisticsInTraining)
      .LoweredAs(LowerBatchNorm)
      .TrainedAs(CallNative)
      .Is(Trait::kCopiesStrided)
      .WithOverhead(3.5)
      .Batched(Family::kPerChannel, BatchBatchNorm,
               {{"input", 1}, {"weight", 0}, {"bias", 0}, {"running_mean", 0}, {"running_var", 0}})
      .Differentiable(1, {"input", "weight", "bias"});
  table
      .Add(
          "aten.instance_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor? running_mean, "
          "Tensor? running_var, bool use_input_stats, float momentum, float eps, "
          "bool cudnn_enabled) -> Tensor")
      .Spelled("torch.nn.functional.instance_norm",
               "Tensor input, Tensor? running_mean=None, Tensor? running_var=None, "
               "Tensor? weight=None, Tensor? bias=None, bool use_input_stats=True, "
               "float momentum=0.1, float eps=1e-05, *, bool cudnn_enabled=True")
      .CheckedInPython([](const Invocation& call) {
        return !call.flag("use_input_stats") || HasSeveralSamples(call, 2);
      })
      .TrainedAs(InstanceNorm)
      // Even without `use_input_stats` it stores the statistics again, averaged over their copies.
      .WithEffects(WritesStatistics);
}

}  // namespace graphopt
