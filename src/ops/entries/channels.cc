// Group norm and PReLU. Each has weights along axis 1, so siblings go side by side on that axis.
#include "ops/entries/common/definitions.h"
#include "ops/entries/common/norms.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// A vector, so that it broadcasts along the channels of the input.
Term PerChannel(Builder& builder, const Invocation& call, const char* name) {
  Shape shape(std::max(call.input().rank() - 1, 0), 1);
  if (!shape.empty()) shape.front() = call.tensor(name).numel();
  return Term(builder, call[name]).Reshape(shape);
}

Results GroupNormType(const Invocation& call) {
  const Type& input = call.tensor("input");
  const int64_t groups = call.integer("num_groups");
  if (input.rank() < 2 || groups < 1 || !AssumeEqual(Mod(input.shape[1], groups), 0))
    Fail("the channels of {} do not form {} groups", ToString(input.shape), groups);
  CheckNormOperands(call, {"weight", "bias"}, {input.shape[1]});
  if (input.rank() >= 4 && !input.is_contiguous() && SuggestsChannelsLast(input))
    GiveUp("its kernels and its tracer disagree on the strides of a channels-last result");
  return {call.Fresh(input.dtype, input.shape)};
}

// As PyTorch counts them, over the whole batch.
bool HasSeveralValuesInAGroup(const Invocation& call) {
  Shape sizes = call.tensor("input").shape;
  if (sizes.size() < 2 || call.integer("num_groups") < 1) return true;  // The op itself refuses.
  sizes[1] = FloorDiv(sizes[1], call.size("num_groups"));
  return AssumeSeveralElements(sizes);
}

Arg GroupNorm(Builder& builder, const Invocation& call) {
  const Type& input = call.tensor("input");
  const Size groups = call.size("num_groups");
  const Size length = FloorDiv(Product(Shape(input.shape.begin() + 1, input.shape.end())), groups);
  Term y = Term(builder, call["input"])
               .Cast(std::max(input.dtype, DType::kFloat32))
               .Reshape({input.shape[0], groups, length})
               .Call("layer_norm", Arg::List({length}), Arg(), Arg(), call["eps"])
               .Reshape(input.shape);
  if (call.has("weight")) y = y * PerChannel(builder, call, "weight");
  if (call.has("bias")) y = y + PerChannel(builder, call, "bias");
  return y.Cast(input.dtype);
}

// As [sample, group, channel, place].
Term Grouped(const Invocation& call, const Term& x) {
  const Size groups = call.size("group");
  if (SurelyLessEqual(groups, 0) || !AssumeEqual(Mod(call.size("C"), groups), 0))
    Fail("{} channels do not form {} groups", call.size("C"), groups);
  return AtLeastFloat32(x).Reshape(
      {call.size("N"), groups, FloorDiv(call.size("C"), groups), call.size("HxW")});
}

Term NativeGroupNorm(const Term& input, const Invocation& call) {
  const Type& type = input.type();
  CheckNormOperands(call, {"weight", "bias"}, {call.size("C")});
  const Term x = Grouped(call, input);
  const Term mean = x.Call("mean.dim", Arg::List({2, 3}), true), centered = x - mean;
  const Term scale =
      ((centered * centered).Call("mean.dim", Arg::List({2, 3}), true) + call["eps"]).Call("rsqrt");
  Term y = (centered * scale).Reshape(type.shape);
  if (call.has("weight")) y = y * PerChannel(y.builder(), call, "weight");
  if (call.has("bias")) y = y + PerChannel(y.builder(), call, "bias");
  const auto kept = [&](const Term& statistic) {
    return statistic.Reshape({call.size("N"), call.size("group")})
        .Cast(type.device == "cpu" ? StatisticsDType(call) : type.dtype);
  };
  return ListOf({WithDenseStrides(y.Cast(type.dtype), SuggestedStrides(type.shape, type)),
                 kept(mean), kept(scale)});
}

Arg NativeGroupNormBackward(Builder& builder, const Invocation& call) {
  const Type& input = call.tensor("input");
  const Term grad = Grouped(call, {builder, call["grad_out"]});
  const Shape shape = grad.type().shape;
  const auto statistic = [&](const char* name) {
    return Term(builder, call[name]).Reshape({shape[0], shape[1], 1, 1});
  };
  const Term standardized =
      (Grouped(call, {builder, call["input"]}) - statistic("mean")) * statistic("rstd");
  const Term weighted = call.has("weight")
                            ? grad * Term(builder, call["weight"]).Reshape({shape[1], shape[2], 1})
                            : grad;
  const auto per_channel = [&](const Term& x) {
    return x.Call("sum.dim_IntList", Arg::List({0, 3})).Reshape({call.size("C")});
  };
  Type of_input = call.Fresh(input.dtype, input.shape);
  of_input.strides = SuggestedStrides(input.shape, input);
  const Type of_weight =
      call.Fresh(call.has("weight") ? call.tensor("weight").dtype : input.dtype, {call.size("C")});
  return MaskedAs(MaskResults(call, {of_input, of_weight, of_weight}),
                  {UnstandardizedGradient(weighted, standardized, statistic("rstd"), {2, 3})
                       .Reshape(input.shape),
                   per_channel(grad * standardized), per_channel(grad)});
}

Arg BatchGroupNorm(Builder& builder, const Siblings& siblings) {
  Arg input = siblings.Concatenated("input", 1);
  // Some of PyTorch's releases save a compact copy of each strided input.
  const auto is_strided = [&](const Arg& each) { return !builder.tensor(each).is_contiguous(); };
  if (builder.tensor(input).is_contiguous() &&
      std::ranges::any_of(siblings.Each("input"), is_strided))
    input = CopyForBackward(builder, siblings, input);
  const Arg wide = EmitWith(builder, siblings,
                            {{"input", input},
                             {"num_groups", siblings.size("num_groups") * siblings.count()},
                             {"weight", siblings.Concatenated("weight", 0)},
                             {"bias", siblings.Concatenated("bias", 0)}});
  return SplitAmong(builder, wide, 1, LengthsOf(siblings, "input", 1));
}

Arg Prelu(Builder& builder, const Invocation& call) {
  const Type &input = call.tensor("self"), &weight = call.tensor("weight");
  const Size channels = input.rank() < 2 ? 1 : input.shape[1];
  if (weight.rank() > 1 || input.dtype != weight.dtype ||
      (weight.numel() != 1 && !AssumeEqual(weight.numel(), channels))) {
    Fail("a weight of {} does not fit an input of {}", ToString(weight), ToString(input));
  }
  const Term x(builder, call["self"]);
  return x.Call("gt.Scalar", 0).Call("where.self", x, x * PerChannel(builder, call, "weight"));
}

Arg BatchPrelu(Builder& builder, const Siblings& siblings) {
  const Type& weight = siblings.tensor("weight");
  if (siblings.input().rank() == 0) GiveUp("a 0-d operand has no axis for the channels");
  const Arg slopes =
      weight.rank() == 0 ? siblings.Stacked("weight") : siblings.Concatenated("weight", 0);
  if (weight.numel() == 1) {
    const Arg wide = builder.Emit("prelu", {siblings.Stack(siblings.Each("self"), 1), slopes});
    return builder.MoveAxis(wide, 1, 0);
  }
  const Arg wide = builder.Emit("prelu", {siblings.Concatenated("self", 1), slopes});
  return SplitAmong(builder, wide, 1, LengthsOf(siblings, "self", 1));
}

}  // namespace

void AddChannelOps(OpTable& table) {
  table
      .Add(
          "aten.group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, "
          "float eps=1e-05, bool cudnn_enabled=True) -> Tensor")
      .Spelled("torch.nn.functional.group_norm")
      .CheckedInPython(HasSeveralValuesInAGroup)
      .Typed(GroupNormType, StrideUse::kChannelsLast)
      .TrainedAs(GroupNorm)
      .WithOverhead(3.5)
      .Batched(Family::kPerChannel, BatchGroupNorm)
      .Is(Trait::kCopiesStrided)
      .UnderAutocast(Autocast::kFloat32OnGpu);
  constexpr std::string_view kSizes = "SymInt N, SymInt C, SymInt HxW, int group";
  Define(table,
         fmt::format("aten.native_group_norm(Tensor input, Tensor? weight, Tensor? bias, {}, "
                     "float eps) -> (Tensor, Tensor, Tensor)",
                     kSizes),
         NativeGroupNorm);
  table
      .Add(fmt::format(
          "aten.native_group_norm_backward(Tensor grad_out, Tensor input, Tensor mean, "
          "Tensor rstd, Tensor? weight, {}, bool[3] output_mask) -> (Tensor, Tensor, Tensor)",
          kSizes))
      .TrainedAs(NativeGroupNormBackward);
  table.Add("aten.prelu(Tensor self, Tensor weight) -> Tensor")
      .Spelled("torch.nn.functional.prelu")
      .TrainedAs(Prelu)
      .Strides(StrideUse::kPropagated)
      .WithOverhead(3.5)
      .Batched(Family::kPerChannel, BatchPrelu)
      .Is(Trait::kCopiesStrided)
      .UnderAutocast(Autocast::kLower);
}

}  // namespace graphopt
