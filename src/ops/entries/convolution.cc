// Convolutions. The weight is [outputs, inputs / groups, kernel...]; a transposed convolution runs
// the same connections backwards.
#include "ops/entries/common/definitions.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/matmuls.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/common/window.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Window WindowOf(const Invocation& call) {
  const Type &input = call.tensor("input"), &weight = call.tensor("weight");
  if (weight.rank() < 3 || input.rank() != weight.rank()) {
    Fail("a weight of {} does not fit an input of {}", ToString(weight.shape),
         ToString(input.shape));
  }
  return {call, Trailing(weight.shape, weight.rank() - 2)};
}

// PyTorch convolves sequences as images of one row.
Type AsImage(Type sequence) {
  sequence.strides.insert(sequence.strides.begin() + 2, sequence.strides[2] * sequence.shape[2]);
  sequence.shape.insert(sequence.shape.begin() + 2, 1);
  return sequence;
}

// Results are channels-last if the input or the weight is.
Type InFormat(const Invocation& call, Shape shape) {
  const Type &input = call.tensor("input"), &weight = call.tensor("weight");
  Type result = call.Fresh(input.dtype, std::move(shape));
  if (input.rank() == 3) {  // Such an input is made contiguous first.
    if ((input.is_contiguous() && SuggestsChannelsLast(AsImage(input))) ||
        SuggestsChannelsLast(AsImage(weight))) {
      result.strides = StridesInOrder(result.shape, {0, 2, 1});
    }
  } else if (SuggestsChannelsLast(input) || SuggestsChannelsLast(weight)) {
    if (input.rank() == 5) GiveUp("the strides depend on which kernel is chosen");
    result.strides = ChannelsLastStrides(result.shape);
  }
  return result;
}

Results ConvolutionType(const Invocation& call) {
  const Window window = WindowOf(call);
  const Type &input = call.tensor("input"), &weight = call.tensor("weight");
  CheckMatmulOperands(input, weight);
  if (call.has("bias") && call.tensor("bias").dtype != input.dtype)
    GiveUp("only some of PyTorch's convolutions take a bias of another dtype");
  const Size groups = call.size("groups");
  if (SurelyLessEqual(groups, 0) || !AssumeEqual(Mod(weight.shape[0], groups), 0)) {
    Fail("a weight of {} cannot form {} groups", ToString(weight.shape), groups);
  }
  const bool transposed = call.flag("transposed");
  Size inputs = weight.shape[1] * groups, outputs = weight.shape[0];
  if (transposed) std::swap(inputs, outputs);
  if (!AssumeEqual(input.shape[1], inputs)) {
    Fail("the input must have {} channels, not {}", inputs, input.shape[1]);
  }
  CheckShape(call, "bias", {outputs});

  const size_t rank = window.kernel.size();
  const Shape space = Trailing(input.shape, rank);
  Shape shape = transposed ? window.Unslide(space) : window.Slide(space);
  for (size_t axis = 0; transposed && axis < rank; ++axis) {
    shape[axis] += PerAxis(call, "output_padding", rank)[axis];
    if (!AssumeLessEqual(1, shape[axis])) Fail("the padding leaves no output");
  }
  shape.insert(shape.begin(), {input.shape[0], outputs});
  return {InFormat(call, std::move(shape))};
}

// Calls `visit(input, weight, output)` with the row-major indices of each term of the convolution.
template <class Visit>
void ForEachTerm(const Evaluation& call, const Dims& output_shape, const Visit& visit) {
  const Window window = WindowOf(call);
  const bool transposed = call.flag("transposed");
  // The window slides over `wide`, and has a place for each element of `narrow`.
  Dims wide = call.data("input").shape, narrow = output_shape;
  if (transposed) std::swap(wide, narrow);
  const size_t rank = window.kernel.size();
  const std::vector<Tap> taps = window.Taps(Trailing(wide, rank), Trailing(narrow, rank));
  const int64_t wide_area = CountElements(Trailing(wide, rank));
  const int64_t narrow_area = CountElements(Trailing(narrow, rank));
  const int64_t kernel_area = Product(window.kernel).constant();
  const int64_t groups = call.integer("groups"), depth = wide[1] / groups;
  for (int64_t sample = 0; sample < wide[0]; ++sample) {
    for (int64_t filter = 0; filter < narrow[1]; ++filter) {
      const int64_t first_channel = filter / (narrow[1] / groups) * depth;
      for (int64_t channel = 0; channel < depth; ++channel) {
        for (const Tap& tap : taps) {
          const int64_t w = (sample * wide[1] + first_channel + channel) * wide_area + tap.input;
          const int64_t n = (sample * narrow[1] + filter) * narrow_area + tap.output;
          visit(transposed ? n : w, (filter * depth + channel) * kernel_area + tap.kernel,
                transposed ? w : n);
        }
      }
    }
  }
}

void Convolve(const Evaluation& call, absl::Span<Tensor> results) {
  const Dims& shape = results[0].shape;
  const Elements input = call.data("input").Read(), weight = call.data("weight").Read();
  const Elements bias = ReadOr(call, "bias", shape[1], 0);
  const int64_t area = CountElements(Trailing(shape, shape.size() - 2));
  Elements output(CountElements(shape));
  for (size_t at = 0; at < output.size(); ++at) output[at] = bias[at / area % shape[1]];
  ForEachTerm(call, shape,
              [&](int64_t x, int64_t w, int64_t y) { output[y] += input[x] * weight[w]; });
  results[0].Write(output);
}

Results BackwardType(const Invocation& call) {
  const Shape output = ConvolutionType(call).front().shape;
  CheckShape(call, "grad_output", output);
  return MaskResults(call, {InFormat(call, call.tensor("input").shape),
                            InFormat(call, call.tensor("weight").shape),
                            call.Fresh(call.tensor("input").dtype, {output[1]})});
}

void BackwardKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Tensor output_grad = call.data("grad_output");
  const Elements input = call.data("input").Read(), weight = call.data("weight").Read();
  const Elements grad = output_grad.Read();
  Elements input_grad(input.size()), weight_grad(weight.size()), bias_grad;
  ForEachTerm(call, output_grad.shape, [&](int64_t x, int64_t w, int64_t y) {
    input_grad[x] += grad[y] * weight[w];
    weight_grad[w] += grad[y] * input[x];
  });
  std::vector<int> axes = AxisRange(1, call.input().rank());
  axes.front() = 0;
  for (const Elements& lane : ReadLanes(output_grad, axes)) bias_grad.push_back(Sum(lane));
  WriteIfWanted(results[0], input_grad);
  WriteIfWanted(results[1], weight_grad);
  WriteIfWanted(results[2], bias_grad);
}

Arg ConvolutionGradients(const Pullback& p) {
  const Arg bias_sizes = p.has("bias") ? Arg::List(p.tensor("bias").shape) : Arg();
  return p.grad().Call("convolution_backward", p["input"], p["weight"], bias_sizes, p["stride"],
                       p["padding"], p["dilation"], p["transposed"], p["output_padding"],
                       p["groups"], p.OutputMask({"input", "weight", "bias"}));
}

// The backward is linear in each of its three tensors.
Arg GradientsOfBackward(const Pullback& p) {
  const std::vector<Term> grads = {p.grad(0), p.grad(1), p.grad(2)};
  const auto forward = [&](const Term& input, const Arg& weight) {
    return input.Call("convolution", weight, Arg(), p["stride"], p["padding"], p["dilation"],
                      p["transposed"], p["output_padding"], p["groups"]);
  };
  const auto backward = [&](const Arg& input, const Arg& weight, size_t wanted) {
    Args args(p.args().begin(), p.args().end());
    args[1] = input;
    args[2] = weight;
    args.back() = Arg::List({wanted == 0, wanted == 1, false});
    return p.builder().Emit(p.op(), std::move(args)).items()[wanted];
  };
  Term of_output = p.Zeros("grad_output");
  if (!grads[0].is_none()) of_output = of_output + forward(grads[0], p["weight"]);
  if (!grads[1].is_none()) of_output = of_output + forward(p["input"], grads[1]);
  if (!grads[2].is_none()) of_output = of_output + Along(grads[2], 1, p.input().rank());
  return Arg::List({of_output, grads[1].is_none() ? Arg() : backward(p["input"], grads[1], 0),
                    grads[0].is_none() ? Arg() : backward(grads[0], p["weight"], 1)});
}

double ConvolutionCost(const Invocation& call, const Type& result) {
  const Shape& weight = call.tensor("weight").shape;
  const Type& narrow = call.flag("transposed") ? call.tensor("input") : result;
  return 2 * narrow.numel().Estimate() * Product(Trailing(weight, weight.size() - 1)).Estimate();
}

// The padding in numbers, where it is "valid" or "same". Of an odd amount, `input` gets the last
// one.
Arg NumericPadding(Term& input, const Invocation& call, int rank) {
  if (call["padding"].is_sequence()) return call["padding"];
  const std::string_view name = call.text("padding");
  if (name != "valid" && name != "same") Fail("unknown padding '{}'", name);
  Dims padding(rank, 0), odd;
  for (int axis = 0; name == "same" && axis < rank; ++axis) {
    if (PerAxis(call, "stride", rank)[axis] != 1) Fail("the padding 'same' needs a stride of one");
    const Size kernel = call.tensor("weight").shape[2 + axis];
    const int64_t overhang = ((kernel - 1) * PerAxis(call, "dilation", rank)[axis]).constant();
    padding[axis] = overhang / 2;
    odd.insert(odd.begin(), {0, overhang % 2});
  }
  if (std::ranges::count(odd, 1) > 0) input = input.Call("constant_pad_nd", Arg::List(odd));
  return Arg::List(padding);
}

// On a CPU, autocast would act on `convolution` only below autograd; hence the explicit casts.
Arg LowerConvolution(Builder& builder, const Invocation& call, int rank) {
  const Type& weight = call.tensor("weight");
  if (weight.rank() != rank + 2)
    Fail("the weight must be {}-d, not {}", rank + 2, ToString(weight.shape));
  const bool is_one_sample = call.tensor("input").rank() == rank + 1;
  const bool is_transposed = call.has("output_padding");
  Term input(builder, CastAsAutocast(builder, call, "input"));
  if (is_one_sample) input = input.Call("unsqueeze", 0);
  const Arg padding = NumericPadding(input, call, rank);
  const Arg output = builder.Emit(
      "convolution",
      {input, CastAsAutocast(builder, call, "weight"), CastAsAutocast(builder, call, "bias"),
       call["stride"], padding, call["dilation"], is_transposed,
       is_transposed ? call["output_padding"] : Arg::List(Dims(rank, 0)), call["groups"]});
  return is_one_sample ? builder.Emit("squeeze.dims", {output, Arg::List({0})}) : output;
}

// The channels of an input without a batch axis come first.
int ChannelAxis(const Invocation& call) { return 1 - call.tensor("weight").rank(); }

Arg WidenConvolution(Builder& builder, const Siblings& siblings) {
  if (siblings.size("groups") != 1 || siblings.flag("transposed"))
    GiveUp("more filters would be dealt to other channels");
  return WidenAlong(ChannelAxis(siblings))(builder, siblings);
}

Arg BatchConvolution(Builder& builder, const Siblings& siblings) {
  const Type& input = siblings.tensor("input");
  const bool is_transposed = siblings.flag("transposed");
  const Size groups = siblings.size("groups");
  if (siblings.shared("input") && groups == 1 && !is_transposed)
    return WidenConvolution(builder, siblings);
  if (siblings.shared("input") && groups == 1) {
    const Arg wide = EmitWith(builder, siblings,
                              {{"weight", siblings.Concatenated("weight", 1)},
                               {"bias", siblings.Concatenated("bias", 0)}});
    return SplitAmong(builder, wide, 1, LengthsOf(siblings, "weight", 1));
  }
  if (siblings.shared("weight") && siblings.shared("bias") &&
      input.rank() == siblings.tensor("weight").rank()) {
    const Arg tall = EmitWith(builder, siblings, {{"input", siblings.Concatenated("input", 0)}});
    return SplitAmong(builder, tall, 0, LengthsOf(siblings, "input", 0));
  }
  const int axis = input.rank() + ChannelAxis(siblings);
  const Arg wide = EmitWith(builder, siblings,
                            {{"input", siblings.Concatenated("input", axis)},
                             {"weight", siblings.Concatenated("weight", 0)},
                             {"bias", siblings.Concatenated("bias", 0)},
                             {"groups", groups * siblings.count()}});
  const Shape& weight = siblings.tensor("weight").shape;
  return SplitAmong(builder, wide, axis,
                    Shape(siblings.count(), is_transposed ? weight[1] * groups : weight[0]));
}

Op& AddConvolution(OpTable& table, std::string_view schema) {
  return table.Add(schema)
      .Is(Trait::kConvolution, Trait::kAccumulates)
      .WithOverhead(20)
      .Batched(Family::kConvolution, BatchConvolution)
      .Widened(WidenConvolution, {{"weight", 0}, {"bias", 0}})
      .Costing(ConvolutionCost)
      .UnderAutocast(Autocast::kLower)
      .ToleratesRounding({"input", "weight", "bias"});
}

void AddForward(OpTable& table, int rank, std::string_view overload, std::string_view padding) {
  AddConvolution(
      table,
      fmt::format("aten.conv{0}d.{1}(Tensor input, Tensor weight, Tensor? bias=None, "
                  "SymInt[{0}] stride=1, {2}, SymInt[{0}] dilation=1, SymInt groups=1) -> Tensor",
                  rank, overload, padding))
      .Spelled(fmt::format("torch.nn.functional.conv{}d", rank))
      .LoweredAs([rank](Builder& builder, const Invocation& call) {
        return LowerConvolution(builder, call, rank);
      })
      .Strides(StrideUse::kPropagated);
}

// Code that goes by Trait::kConvolution learns from `transposed` how the weight is laid out, so
// this form lacks the trait, and gives way to the one that says so.
void AddTransposed(OpTable& table, int rank) {
  table
      .Add(fmt::format("aten.conv_transpose{0}d{1}(Tensor input, Tensor weight, Tensor? bias=None, "
                       "SymInt[{0}] stride=1, SymInt[{0}] padding=0, SymInt[{0}] output_padding=0, "
                       "SymInt groups=1, SymInt[{0}] dilation=1) -> Tensor",
                       rank, rank == 1 ? "" : ".input"))
      .Spelled(fmt::format("torch.nn.functional.conv_transpose{}d", rank))
      .NormalizedAs([rank](Builder& builder, const Invocation& call) {
        return LowerConvolution(builder, call, rank);
      })
      .Strides(StrideUse::kPropagated)
      .UnderAutocast(Autocast::kLower);
}

}  // namespace

void AddConvolutionOps(OpTable& table) {
  AddConvolution(table,
                 "aten.convolution(Tensor input, Tensor weight, Tensor? bias, SymInt[] stride, "
                 "SymInt[] padding, SymInt[] dilation, bool transposed, SymInt[] output_padding, "
                 "SymInt groups) -> Tensor")
      .Typed(ConvolutionType, StrideUse::kPropagated)
      .Evaluated(Convolve)
      .Derived("input weight bias", ConvolutionGradients);
  table
      .Add(
          "aten.convolution_backward(Tensor grad_output, Tensor input, Tensor weight, "
          "SymInt[]? bias_sizes, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
          "bool transposed, SymInt[] output_padding, SymInt groups, bool[3] output_mask) -> "
          "(Tensor, Tensor, Tensor)")
      .Typed(BackwardType, StrideUse::kPropagated)
      .Evaluated(BackwardKernel)
      .Derived("grad_output input weight", GradientsOfBackward)
      .Is(Trait::kConvolution)
      .Costing([](const Invocation& call, const Type&) {
        return 2 * ConvolutionCost(call, call.tensor("grad_output"));
      })
      .ToleratesRounding({"grad_output", "input", "weight"});

  for (const int rank : {1, 2, 3}) {
    AddForward(table, rank, "default", fmt::format("SymInt[{}] padding=0", rank));
    AddForward(table, rank, "padding", "str padding='valid'");
    AddTransposed(table, rank);
  }
}

}  // namespace graphopt
