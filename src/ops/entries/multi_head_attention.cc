// What nn.MultiheadAttention and nn.TransformerEncoderLayer call.
//
// The Python function is taken apart at once, into the linears and the attention that it would call
// itself, and those are what gets batched. The fused kernels for inference stay whole.
#include <cmath>
#include <limits>

#include "ops/entries/common/definitions.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

// PyTorch words the error, if this is one.
void Require(bool holds) {
  if (!holds) GiveUp("its operands do not fit together");
}

void RequireShape(const Term& x, const Shape& shape) {
  Require(x.type().shape.size() == shape.size() && AssumeEqualShapes(x.type().shape, shape));
}

// Neighbours that are one tensor share one linear, if their weights are packed.
std::vector<Term> Project(const std::vector<Term>& inputs, const Term& weight, const Term& bias) {
  const Size width = inputs[0].type().shape.back();
  RequireShape(weight, {width * 3, width});
  const Dims counts = inputs[1] != inputs[2]   ? Dims{1, 1, 1}
                      : inputs[0] != inputs[1] ? Dims{1, 2}
                                               : Dims{3};
  Shape rows;
  for (const int64_t count : counts) rows.push_back(width * count);
  const auto split = [&](const Term& all) {
    return all.is_none() || rows.size() == 1
               ? std::vector(rows.size(), all)
               : Unpack(all.Call("split_with_sizes", Arg::List(rows)));
  };
  const std::vector<Term> weights = split(weight), biases = split(bias);
  std::vector<Term> projected;
  for (size_t i = 0; i < counts.size(); ++i) {
    const Term wide = inputs[projected.size()].Call("linear", weights[i], biases[i]);
    const Arg widths = Arg::List(Shape(counts[i], width));
    for (const Term& part :
         counts[i] == 1 ? std::vector{wide} : Unpack(wide.Call("split_with_sizes", widths, 2))) {
      projected.push_back(part);
    }
  }
  return projected;
}

// From [a, b, width] to [a, b, heads, width / heads].
Term SplitHeads(const Term& x, const Size& heads) {
  const Shape& shape = x.type().shape;
  Require(SurelyLessEqual(1, heads) && AssumeEqual(Mod(shape[2], heads), 0));
  return x.Reshape({shape[0], shape[1], heads, FloorDiv(shape[2], heads)});
}

// Sequences are [position, sample, feature].
class MultiHeadAttention {
 public:
  MultiHeadAttention(Builder& builder, const Invocation& call)
      : builder_(builder),
        call_(call),
        query_(call.tensor("query")),
        is_batched_(query_.rank() == 3),
        heads_(call.size("num_heads")) {
    if (call.has("static_k") || call.has("static_v")) GiveUp("it has static keys or values");
    const Type &key = call.tensor("key"), &value = call.tensor("value");
    Require((is_batched_ || query_.rank() == 2) && key.rank() == query_.rank() &&
            value.rank() == query_.rank() && call.has("bias_k") == call.has("bias_v") &&
            (call.has("attn_mask") || !call.flag("is_causal")) &&
            AssumeEqual(query_.shape.back(), call.size("embed_dim_to_check")));
    length_ = query_.shape[0];
    span_ = key.shape[0];
    batch_ = is_batched_ ? query_.shape[1] : 1;
  }

  Arg Emit() const {
    std::vector<Term> qkv = Projections();
    Term mask = Mask();
    for (const auto& [x, bias] : {std::pair(&qkv[1], "bias_k"), std::pair(&qkv[2], "bias_v")}) {
      RequireShape(*x, {span_, batch_, query_.shape.back()});
      if (call_.has(bias))
        *x = ListOf({*x, Get(bias).Call("repeat", Arg::List({1, batch_, 1}))}).Call("cat", 0);
      if (call_.flag("add_zero_attn"))
        *x = x->Call("constant_pad_nd", Arg::List({0, 0, 0, 0, 0, 1}));
    }
    if (const Size added = qkv[1].type().shape[0] - span_; added != 0 && !mask.is_none())
      mask = mask.Call("constant_pad_nd", Arg::List({0, added}));
    for (Term& x : qkv) x = SplitHeads(x, heads_);
    return call_.flag("need_weights") ? AttendWithWeights(qkv, mask) : Attend(qkv, mask);
  }

 private:
  Term Get(const char* name) const { return {builder_, call_[name]}; }
  Term Unbatched(const Term& x, int axis) const {
    return is_batched_ ? x : x.Call("squeeze.dim", axis);
  }
  double dropout() const { return call_.flag("training") ? call_.number("dropout_p") : 0; }
  // The kernel may take the caller's word for it, and so needs no mask.
  bool is_causal() const {
    return call_.flag("is_causal") && !call_.has("key_padding_mask") && !call_.flag("need_weights");
  }

  std::vector<Term> Projections() const {
    std::vector<Term> inputs = {Get("query"), Get("key"), Get("value")};
    for (Term& x : inputs) x = is_batched_ ? x : x.Call("unsqueeze", 1);
    const Term bias = Get("in_proj_bias");
    if (!call_.flag("use_separate_proj_weight"))
      return Project(inputs, Get("in_proj_weight"), bias);
    const std::vector<Term> biases =
        bias.is_none() ? std::vector(3, bias) : Unpack(bias.Call("chunk", 3));
    Require(biases.size() == 3);
    for (size_t i = 0; const char* name : {"q_proj_weight", "k_proj_weight", "v_proj_weight"}) {
      RequireShape(Get(name), {query_.shape.back(), inputs[i].type().shape.back()});
      inputs[i] = inputs[i].Call("linear", Get(name), biases[i]);
      ++i;
    }
    return inputs;
  }

  Term Additive(const char* name, const Shape& given, const Shape& shape) const {
    const Term mask = Get(name);
    RequireShape(mask, given);
    if (IsFloat(mask.type().dtype)) return mask.Reshape(shape);
    Require(mask.type().dtype == DType::kBool);
    return mask.Call("zeros_like", query_.dtype)
        .Call("masked_fill.Scalar", mask, kMasked)
        .Reshape(shape);
  }

  // What to add to scores of [sample, head, query, key], or None.
  Term Mask() const {
    Term mask(builder_, Arg());
    if (call_.has("attn_mask")) {
      mask = call_.tensor("attn_mask").rank() == 2
                 ? Additive("attn_mask", {length_, span_}, {1, 1, length_, span_})
                 : Additive("attn_mask", {batch_ * heads_, length_, span_},
                            {batch_, heads_, length_, span_});
    }
    if (!call_.has("key_padding_mask")) return is_causal() ? Term(builder_, Arg()) : mask;
    const Term padding =
        Additive("key_padding_mask", is_batched_ ? Shape{batch_, span_} : Shape{span_},
                 {batch_, 1, 1, span_});
    return mask.is_none() ? padding : mask + padding;
  }

  // The heads' results have the positions first.
  Term Output(const Term& heads) const {
    const Term rows = heads.Reshape({length_ * batch_, query_.shape.back()})
                          .Call("linear", Get("out_proj_weight"), Get("out_proj_bias"));
    return Unbatched(rows.Reshape({length_, batch_, rows.type().shape.back()}), 1);
  }

  Arg Attend(const std::vector<Term>& qkv, const Term& mask) const {
    const Term heads = Moved(qkv[0], 0, 2)
                           .Call("scaled_dot_product_attention", Moved(qkv[1], 0, 2),
                                 Moved(qkv[2], 0, 2), mask, dropout(), is_causal());
    return Arg::List({Output(Moved(heads, 2, 0)), Arg()});
  }

  Arg AttendWithWeights(std::vector<Term> qkv, const Term& mask) const {
    const Size depth = qkv[0].type().shape.back(), span = qkv[1].type().shape[0];
    for (Term& x : qkv) x = Moved(x.Reshape({x.type().shape[0], batch_ * heads_, depth}), 0, 1);
    const Term query = qkv[0] * std::sqrt(1 / static_cast<double>(depth.constant()));
    const auto merged = [&] {
      const Shape& shape = mask.type().shape;
      if (shape[0] == 1 && shape[1] == 1) return mask.Reshape({1, shape[2], span});
      return Expanded(mask, {batch_, heads_, shape[2], span})
          .Reshape({batch_ * heads_, shape[2], span});
    };
    const Term scores = mask.is_none() ? query.Call("bmm", qkv[1].Transposed())
                                       : merged().Call("baddbmm", query, qkv[1].Transposed());
    Term weights = scores.Call("softmax.int", -1);
    if (dropout() > 0) weights = weights.Call("dropout", dropout(), true);
    const Term output = Output(Moved(weights.Call("bmm", qkv[2]), 1, 0));
    weights = weights.Reshape({batch_, heads_, length_, span});
    if (call_.flag("average_attn_weights")) weights = weights.Call("mean.dim", Arg::List({1}));
    return ListOf({output, Unbatched(weights, 0)});
  }

  Builder& builder_;
  const Invocation& call_;
  const Type query_;
  const bool is_batched_;
  const Size heads_;
  Size length_, span_, batch_;
};

// The fused kernels' output and weights, for sequences of [sample, position, feature]. Whatever its
// dtype, their mask only says what is left out.
std::pair<Term, Term> AttendFused(const std::vector<Term>& inputs, const Invocation& call,
                                  const Size& heads) {
  Builder& builder = inputs[0].builder();
  const Shape shape = inputs[0].type().shape;
  if (call.mode().autocast) GiveUp("what autocast does to it depends on the kernel");
  Require(shape.size() == 3 && shape[0] != 0 && shape[1] != 0);
  for (const Term& x : inputs) RequireShape(x, shape);
  std::vector<Term> qkv =
      Project(inputs, {builder, call["qkv_weight"]}, {builder, call["qkv_bias"]});
  for (Term& x : qkv) x = Moved(SplitHeads(x, heads), 1, 2);
  Term scores = (qkv[0] / std::sqrt(static_cast<double>(qkv[0].type().shape.back().constant())))
                    .Call("matmul", qkv[1].Transposed());
  if (call.has("mask")) {
    constexpr int64_t kKeyPadding = 1;
    Term mask = Term(builder, call["mask"]).Cast(DType::kBool);
    if (call["mask_type"] == Arg(kKeyPadding) && mask.type().rank() == 2)
      mask = mask.Reshape({shape[0], 1, 1, shape[1]});
    scores = scores.Call("masked_fill.Scalar", mask, kMasked);
  }
  const Term weights = scores.Call("softmax.int", -1);
  const Term merged = Moved(weights.Call("matmul", qkv[2]), 2, 1).Reshape(shape);
  return {merged.Call("linear", call["proj_weight"], call["proj_bias"]), weights};
}

Term FusedAttention(const Term& query, const Invocation& call) {
  Builder& builder = query.builder();
  const auto [output, weights] = AttendFused(
      {query, {builder, call["key"]}, {builder, call["value"]}}, call, call.size("num_head"));
  if (!call.flag("need_weights")) return {builder, Arg::List({output, Arg()})};
  return ListOf({output, call.flag("average_attn_weights")
                             ? weights.Call("mean.dim", Arg::List({1}))
                             : weights});
}

Term EncoderLayer(const Term& source, const Invocation& call) {
  const auto get = [&](std::string_view name, int i) {
    return call[fmt::format("{}_{}", name, i)];
  };
  const auto with_residual = [&](const Term& x, int i, const auto& block) {
    const auto norm = [&](const Term& y) {
      return y.Call("layer_norm", Arg::List({call["embed_dim"]}), get("norm_weight", i),
                    get("norm_bias", i), call["eps"]);
    };
    return call.flag("norm_first") ? block(norm(x)) + x : norm(block(x) + x);
  };
  const Term attended = with_residual(source, 1, [&](const Term& x) {
    return AttendFused({x, x, x}, call, call.size("num_heads")).first;
  });
  return with_residual(attended, 2, [&](const Term& x) {
    return x.Call("linear", get("ffn_weight", 1), get("ffn_bias", 1))
        .Call(call.flag("use_gelu") ? "gelu" : "relu")
        .Call("linear", get("ffn_weight", 2), get("ffn_bias", 2));
  });
}

}  // namespace

void AddMultiHeadAttentionOps(OpTable& table) {
  table
      .Add(
          "torch.nn.functional.multi_head_attention_forward(Tensor query, Tensor key, "
          "Tensor value, int embed_dim_to_check, int num_heads, Tensor? in_proj_weight, "
          "Tensor? in_proj_bias, Tensor? bias_k, Tensor? bias_v, bool add_zero_attn, "
          "float dropout_p, Tensor out_proj_weight, Tensor? out_proj_bias, bool training=True, "
          "Tensor? key_padding_mask=None, bool need_weights=True, Tensor? attn_mask=None, "
          "bool use_separate_proj_weight=False, Tensor? q_proj_weight=None, "
          "Tensor? k_proj_weight=None, Tensor? v_proj_weight=None, Tensor? static_k=None, "
          "Tensor? static_v=None, bool average_attn_weights=True, bool is_causal=False) -> "
          "(Tensor, Tensor)")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return MultiHeadAttention(builder, call).Emit();
      })
      .WithEffects([](const Invocation& call, Effects& effects) {
        effects.random = call.flag("training") && call.flag("dropout_p");
      });

  constexpr std::string_view kWeights =
      "Tensor qkv_weight, Tensor qkv_bias, Tensor proj_weight, Tensor proj_bias";
  Define(table,
         fmt::format("aten._native_multi_head_attention(Tensor query, Tensor key, Tensor value, "
                     "int embed_dim, int num_head, {}, Tensor? mask=None, bool need_weights=True, "
                     "bool average_attn_weights=True, int? mask_type=None) -> (Tensor, Tensor)",
                     kWeights),
         FusedAttention);
  Define(table,
         fmt::format("aten._transformer_encoder_layer_fwd(Tensor src, int embed_dim, "
                     "int num_heads, {}, bool use_gelu, bool norm_first, float eps, "
                     "Tensor norm_weight_1, Tensor norm_bias_1, Tensor norm_weight_2, "
                     "Tensor norm_bias_2, Tensor ffn_weight_1, Tensor ffn_bias_1, "
                     "Tensor ffn_weight_2, Tensor ffn_bias_2, Tensor? mask=None, "
                     "int? mask_type=None) -> Tensor",
                     kWeights),
         EncoderLayer);
}

}  // namespace graphopt
