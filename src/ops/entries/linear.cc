// linear(x, weight, bias) is x @ weight.T + bias.
#include "ops/entries/common/matmuls.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Shape LinearShape(const Invocation& call) {
  const Shape &input = call.tensor("input").shape, &weight = call.tensor("weight").shape;
  if (input.empty() || weight.empty() || weight.size() > 2 ||
      !AssumeEqual(input.back(), weight.back())) {
    Fail("a weight of {} does not fit an input of {}", ToString(weight), ToString(input));
  }
  Shape shape(input.begin(), input.end() - 1);
  if (weight.size() == 2) shape.push_back(weight.front());
  return shape;
}

Results LinearType(const Invocation& call) {
  const Type& input = call.tensor("input");
  Type result = call.Fresh(input.dtype, LinearShape(call));
  CheckMatmulOperands(input, call.tensor("weight"));
  if (call.has("bias")) {
    const Type& bias = call.tensor("bias");
    // PyTorch has a fused path and a plain one, which accept different odd biases.
    if (input.rank() != 2 && (bias.dtype != input.dtype || bias.rank() > 1)) {
      GiveUp("what a bias of {} does depends on the input's strides", ToString(bias));
    }
    CheckMatmulOperands(input, bias);
    CheckExpands(bias.shape, result.shape);
  }
  return {std::move(result)};
}

Arg LowerLinear(Builder& builder, const Invocation& call) {
  if (call.tensor("weight").rank() == 1) {
    const Arg input = CastAsAutocast(builder, call, "input");
    const Arg matmul = EmitMatmul(builder, input, CastAsAutocast(builder, call, "weight"));
    if (!call.has("bias")) return matmul;
    return builder.Emit("add.Tensor", {matmul, CastAsAutocast(builder, call, "bias")});
  }
  if (call.has("bias") && call.tensor("bias").rank() > 1 && call.tensor("input").rank() != 2) {
    GiveUp("the bias has rows, which merging the input's would misplace");
  }
  const Arg rows = MergeRows(builder, call["input"]);
  const Arg columns = builder.Permute(call["weight"], {1, 0});
  const Arg matmul = call.has("bias") ? builder.Emit("addmm", {call["bias"], rows, columns})
                                      : builder.Emit("mm", {rows, columns});
  return builder.Reshape(matmul, LinearShape(call));
}

// A weight's gradient comes out laid out like the operand that it was. If that is its transpose,
// autograd copies it into each weight, which takes about as long as transposing this many results.
// Slices of a pack share one such copy, which is cheaper than transposed activations.
constexpr double kResultsPerCopy = 4096;

// Takes [siblings, rows, inputs] to [siblings, rows, outputs].
Arg MultiplyEach(Builder& builder, const Siblings& siblings, const Arg& rows) {
  const Type &input = siblings.tensor("input"), &weight = siblings.tensor("weight");
  const bool is_outer = weight.shape[1] == 1 && !siblings.mode().autocast && IsFloat(input.dtype) &&
                        ByteWidth(input.dtype) >= 4;
  const bool is_transposed =
      !is_outer && weight.requires_grad && siblings.mode().grad && weight.shape[0] != 1 &&
      siblings.AreOnlyReaders("weight") &&
      Product(LinearShape(siblings)).Estimate() <= kResultsPerCopy + weight.numel().Estimate();
  Term left(builder, rows), right(builder, OnePerSibling(builder, siblings, "weight"));
  Arg bias = siblings["bias"];
  if (is_transposed) {
    left = std::exchange(right, left);
    if (siblings.has("bias")) {
      const Term all(builder, siblings.shared("bias") ? bias : siblings.Stacked("bias"));
      bias = all.Reshape(
          {siblings.shared("bias") ? 1 : siblings.count(), siblings.tensor("bias").numel(), 1});
    }
  } else {
    bias = SharedOrStacked(builder, siblings, "bias", 2);
  }
  right = right.Transposed();
  // With one input feature there is nothing to sum, and a batched matmul is at its slowest.
  const Term matmul(builder,
                    bias.is_none()
                        ? builder.Emit(is_outer ? "mul.Tensor" : "bmm", {left, right})
                        : builder.Emit(is_outer ? "addcmul" : "baddbmm", {bias, left, right}));
  return is_transposed ? matmul.Transposed() : matmul;
}

Arg BatchLinear(Builder& builder, const Siblings& siblings) {
  const Shape& weight = siblings.tensor("weight").shape;
  if (weight.size() != 2) GiveUp("the weight is a vector");
  const bool has_bias = siblings.has("bias");
  if (has_bias && siblings.tensor("bias").rank() > 1) GiveUp("the bias has rows");

  if (siblings.shared("weight") && (!has_bias || siblings.shared("bias"))) {
    return builder.Emit("linear",
                        {siblings.Stacked("input"), siblings["weight"], siblings["bias"]});
  }
  // A bias that broadcasts would spill into its neighbours' columns.
  if (siblings.shared("input") && !WideningMisaligns(siblings) &&
      (!has_bias || siblings.tensor("bias").shape == Shape{weight[0]})) {
    return siblings.op().wide_rule(builder, siblings);
  }
  const Arg rows = MergeRows(builder, OnePerSibling(builder, siblings, "input"), /*kept=*/1);
  return builder.Reshape(MultiplyEach(builder, siblings, rows),
                         StackedShape(siblings, LinearShape(siblings)));
}

}  // namespace

void AddLinearOps(OpTable& table) {
  table.Add("aten.linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
      .Spelled("torch.nn.functional.linear")
      .Typed(LinearType, StrideUse::kIgnored)
      .LoweredAs(LowerLinear)
      .Multiplies({.left = "input", .right = "weight", .transposes_right = true})
      .Takes(OperandRole::kAddend, "bias")
      .WithOverhead(2)
      .Batched(Family::kLinear, BatchLinear)
      .Widened(WidenAlong(-1), {{"weight", 0}, {"bias", -1}})
      .Costing(MatmulFlops("input"))
      .UnderAutocast(Autocast::kLower)
      .ToleratesRounding({"input", "weight", "bias"});
}

}  // namespace graphopt
