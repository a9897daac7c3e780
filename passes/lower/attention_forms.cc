// Attention and its fused kernels as matmuls and a softmax.
#include "ops/entries/attention.h"
#include "passes/lower/forms.h"

namespace graphopt {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

// A fused kernel's operands are [batch, heads, positions, features].
class FusedCall {
 public:
  explicit FusedCall(const FormCall& call)
      : c_(call),
        query(call["query"]),
        key(ForEachHead(call["key"])),
        value(ForEachHead(call["value"])),
        scale(call.has("scale") ? call.number("scale")
                                : 1 / std::sqrt(query.type().shape.back().constant())) {
    if (call.number("dropout_p") != 0) GiveUp("its kernel draws the dropout's mask");
  }

  Term Scores() const {
    Term scores = (query * scale).Call("matmul", key.Transposed());
    for (const char* mask : {"attn_mask", "attn_bias"}) {
      if (c_.has(mask)) scores = scores + c_[mask];
    }
    if (!c_.flag("is_causal")) return scores;
    const Shape shape = scores.type().shape;
    if (c_.input().device != "cpu" && shape[2] != shape[3])
      GiveUp("a GPU's kernels differ in where the causal diagonal starts");
    const Term is_later =
        c_.Range(shape[3]).Call("gt.Tensor", c_.Range(shape[2]).Call("unsqueeze", 1));
    return scores.Call("masked_fill.Scalar", is_later, kMasked);
  }

  // The reverse of ForEachHead, for a gradient.
  Term SumOverGroups(const Term& gradient, const char* name) const {
    const Shape shape = c_.tensor(name).shape;
    if (shape == gradient.type().shape) return gradient;
    return gradient.Reshape(Grouped(shape)).Call("sum.dim_IntList", Arg::List({2}));
  }

 private:
  Shape Grouped(Shape shape) const {
    shape.insert(shape.begin() + 2, FloorDiv(c_.tensor("query").shape[1], shape[1]));
    return shape;
  }

  // Gives each query head the key or value head of its group.
  Term ForEachHead(const Term& x) const {
    Shape shape = x.type().shape;
    const Shape grouped = Grouped(shape);
    shape[1] = c_.tensor("query").shape[1];
    if (shape == x.type().shape) return x;
    return Term(x.builder(), x.builder().Expand(x.Call("unsqueeze", 2), grouped)).Reshape(shape);
  }

  const FormCall& c_;

 public:
  const Term query, key, value;
  const double scale;
};

// The CPU's kernel also gives each row's logsumexp. What a GPU's keeps beside it is its own.
Arg FusedForward(const FormCall& c) {
  const FusedCall attention(c);
  const Term scores = attention.Scores();
  Args results(*c.op().schema.result_count);
  results[0] = scores.Call("_safe_softmax", 3).Call("matmul", attention.value);
  if (results.size() == 2) {
    const Term totals = scores.Call("logsumexp", Arg::List({3}));
    results[1] = totals.Where(totals.Call("ne.Scalar", kMasked));
  }
  return Arg::List(results);
}

Arg FusedBackward(const FormCall& c) {
  const FusedCall attention(c);
  const Term grad = c["grad_out"];
  const Term weights = (attention.Scores() - c["logsumexp"].Call("unsqueeze", 3)).Call("exp");
  const Term expected = (grad * c["out"]).Call("sum.dim_IntList", Arg::List({3}), true);
  const Term slopes =
      weights * (grad.Call("matmul", attention.value.Transposed()) - expected) * attention.scale;
  return Arg::List(
      {slopes.Call("matmul", attention.key),
       attention.SumOverGroups(slopes.Transposed().Call("matmul", attention.query), "key"),
       attention.SumOverGroups(weights.Transposed().Call("matmul", grad), "value")});
}

}  // namespace

void AddAttentionForms(FormTable& table) {
  table.Add("scaled_dot_product_attention",
            [](const FormCall& c) { return AttendStepwise(c.builder(), c); });
  table.AddFormula(
      "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
      "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention",
      FusedForward);
  table.AddFormula("_scaled_dot_product_flash_attention_for_cpu_backward", FusedBackward);
}

}  // namespace graphopt
