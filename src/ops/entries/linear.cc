// linear(x, weight, bias) is x @ weight.T + bias.
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/products.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Shape LinearShape(const Invocation& call) {
  const Shape &input = call.tensor("input").shape, &weight = call.tensor("weight").shape;
  if (input.empty() || weight.empty() || weight.size() > 2 ||
      ProveEqual(input.back(), weight.back()) == Truth::kNo) {
    Fail("a weight of {} does not fit an input of {}", ToString(weight), ToString(input));
  }
  Shape shape(input.begin(), input.end() - 1);
  if (weight.size() == 2) shape.push_back(weight.front());
  return shape;
}

Results LinearType(const Invocation& call) {
  const Type& input = call.tensor("input");
  Type result = call.Fresh(input.dtype, LinearShape(call));
  CheckFactors(input, call.tensor("weight"));
  if (call.has("bias")) {
    const Type& bias = call.tensor("bias");
    // PyTorch has a fused path and a plain one, which accept different odd biases.
    if (input.rank() != 2 && (bias.dtype != input.dtype || bias.rank() > 1)) {
      GiveUp("what a bias of {} does depends on the input's strides", ToString(bias));
    }
    CheckFactors(input, bias);
    CheckExpands(bias.shape, result.shape);
  }
  return {std::move(result)};
}

Arg LowerLinear(Builder& builder, const Invocation& call) {
  if (call.tensor("weight").rank() == 1) {
    const Arg input = CastAsAutocast(builder, call, "input");
    const Arg product = EmitMatmul(builder, input, CastAsAutocast(builder, call, "weight"));
    if (!call.has("bias")) return product;
    return builder.Emit("add.Tensor", {product, CastAsAutocast(builder, call, "bias")});
  }
  if (call.has("bias") && call.tensor("bias").rank() > 1 && call.tensor("input").rank() != 2) {
    GiveUp("the bias has rows, which merging the input's would misplace");
  }
  const Arg rows = MergeRows(builder, call["input"]);
  const Arg columns = builder.Permute(call["weight"], {1, 0});
  const Arg product = call.has("bias") ? builder.Emit("addmm", {call["bias"], rows, columns})
                                       : builder.Emit("mm", {rows, columns});
  return builder.Reshape(product, LinearShape(call));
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
  if (siblings.shared("input") &&
      (!has_bias || siblings.tensor("bias").shape == Shape{weight[0]})) {
    return siblings.op().wide_rule(builder, siblings);
  }
  const Arg rows = MergeRows(builder, OnePerSibling(builder, siblings, "input"), /*kept=*/1);
  const Arg columns = builder.Permute(OnePerSibling(builder, siblings, "weight"), {0, 2, 1});
  // With one input feature there is nothing to sum, and a batched product is at its slowest.
  if (weight[1] == 1 && !siblings.mode().autocast && ByteWidth(siblings.input().dtype) >= 4 &&
      IsFloat(siblings.input().dtype)) {
    const Arg terms =
        has_bias ? builder.Emit("addcmul",
                                {SharedOrStacked(builder, siblings, "bias", 2), rows, columns})
                 : builder.Emit("mul.Tensor", {rows, columns});
    return builder.Reshape(terms, StackedShape(siblings, LinearShape(siblings)));
  }
  const Arg product =
      has_bias
          ? builder.Emit("baddbmm", {SharedOrStacked(builder, siblings, "bias", 2), rows, columns})
          : builder.Emit("bmm", {rows, columns});
  return builder.Reshape(product, StackedShape(siblings, LinearShape(siblings)));
}

}  // namespace

void AddLinearOps(OpTable& table) {
  table.Add("aten.linear(Tensor input, Tensor weight, Tensor? bias=None) -> Tensor")
      .Spelled("torch.nn.functional.linear")
      .Typed(LinearType, StrideUse::kIgnored)
      .LoweredAs(LowerLinear)
      .Batched(Family::kLinear, BatchLinear)
      .Widened(WidenAlong(-1), {{"weight", 0}, {"bias", -1}})
      .Costing(ProductCost("input"))
      .UnderAutocast(Autocast::kLower)
      .BearsRounding({"input", "weight", "bias"});
}

}  // namespace graphopt
