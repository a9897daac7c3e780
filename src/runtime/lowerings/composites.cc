// Ops that the runtime takes apart otherwise than their entries do, so that the rows keep an axis
// of their own, and weights meet only pointwise ops and matmuls.
#include <cmath>
#include <limits>

#include "runtime/lowerings/lowering.h"

namespace graphopt::tiles {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Their kernels round only once.
Term Wide(Builder& builder, const Invocation& call, std::string_view name) {
  return Term(builder, call[name]).Cast(DType::kFloat32);
}

Term ScaleAndShift(const Term& x, const Arg& weight, const Arg& bias) {
  if (bias.is_none()) return weight.is_none() ? x : x * weight;
  return weight.is_none() ? x + bias : Term(x.builder(), bias).Call("addcmul", x, weight);
}

Arg LayerNorm(Builder& builder, const Invocation& call) {
  const Term all =
      Wide(builder, call, "input")
          .Call("native_layer_norm", call["normalized_shape"], Arg(), Arg(), call["eps"]);
  return ScaleAndShift({builder, all.items()[0]}, call["weight"], call["bias"])
      .Cast(call.input().dtype);
}

Arg BatchNorm(Builder& builder, const Invocation& call) {
  if (call.flag("training")) GiveUp("it mixes the rows");
  Shape shape(call.input().rank() - 1, 1);
  shape[0] = call.input().shape[1];
  const auto per_channel = [&](const char* name) -> Arg {
    return call.has(name) ? Wide(builder, call, name).Reshape(shape) : Arg();
  };
  for (const char* name : {"running_mean", "running_var"}) {
    if (call.tensor(name).requires_grad) GiveUp("its statistics take no gradient");
  }
  const Term deviation = (Term(builder, per_channel("running_var")) + call["eps"]).Call("sqrt");
  const Term normal = (Wide(builder, call, "input") - per_channel("running_mean")) / deviation;
  return ScaleAndShift(normal, per_channel("weight"), per_channel("bias")).Cast(call.input().dtype);
}

Arg AddMatmul(Builder& builder, const Invocation& call) {
  if (call.number("alpha") != 1 || call.number("beta") != 1) GiveUp("it scales its terms");
  const MatmulForm& form = *call.op().matmul;
  const Term product =
      Wide(builder, call, form.left).Call("matmul", Wide(builder, call, form.right));
  return (product + call["self"]).Cast(call.input().dtype);
}

Arg FutureMask(TileBuilder& builder, const Type& scores) {
  const int64_t queries = scores.shape.end()[-2].constant(), keys = scores.shape.back().constant();
  std::vector<float> mask(queries * keys);
  for (int64_t i = 0; i < std::ssize(mask); ++i) mask[i] = i % keys > i / keys ? 1 : 0;
  return builder.Define(Type::Tensor(DType::kBool, {queries, keys}),
                        builder.steps.Constants(mask, {queries, keys}));
}

Arg Attention(Builder& builder, const Invocation& call) {
  if (call.flag("enable_gqa") || call.number("dropout_p") != 0 ||
      (call.flag("is_causal") && call.has("attn_mask")))
    GiveUp("the runtime's attention has no groups, no dropout and at most one mask");
  const auto depth = static_cast<double>(call.tensor("query").shape.back().constant());
  const double scale = call.has("scale") ? call.number("scale") : 1 / std::sqrt(depth);
  Term scores =
      Wide(builder, call, "query").Call("matmul", Wide(builder, call, "key").Transposed()) * scale;
  if (call.flag("is_causal")) {
    scores = scores.Call("masked_fill.Scalar",
                         FutureMask(static_cast<TileBuilder&>(builder), scores.type()), kMasked);
  } else if (call.has("attn_mask")) {
    const Term mask(builder, call["attn_mask"]);
    scores = scores +
             (mask.type().dtype == DType::kBool ? mask.Call("where.Scalar", 0.0, kMasked) : mask);
  }
  return scores.Call("_safe_softmax", -1)
      .Call("matmul", Wide(builder, call, "value"))
      .Cast(call.input().dtype);
}

}  // namespace

void AddCompositeLowerings(Lowerings& lowerings) {
  lowerings["layer_norm"] = {.expansion = LayerNorm};
  lowerings["batch_norm"] = {.expansion = BatchNorm};
  lowerings["scaled_dot_product_attention"] = {.expansion = Attention};
  for (const char* name : {"addmm", "baddbmm"}) lowerings[name] = {.expansion = AddMatmul};
}

}  // namespace graphopt::tiles
