// Scaled dot-product attention: softmax(query @ key.mT * scale + mask) @ value, for each head.
#include "ops/entries/attention.h"

#include <algorithm>
#include <cmath>

#include "ops/entries/attention_kernels.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/matmuls.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

bool AreEqual(const Size& a, const Size& b) {
  const Truth truth = ProveEqual(a, b);
  if (truth == Truth::kUnknown) GiveUp("the kernel depends on whether {} is {}", a, b);
  return truth == Truth::kYes;
}

// Whether a CPU runs its flash kernel, which it prefers unless the caller has switched it off.
bool RunsFlash(const Invocation& call) {
  const Type& query = call.tensor("query");
  for (const char* name : {"query", "key", "value"}) {
    const Type& type = call.tensor(name);
    const Type& heads = call.flag("enable_gqa") && &type != &query ? call.tensor("key") : query;
    if (type.rank() != 4 || type.shape[2] == 0 || !AreEqual(type.strides[3], 1) ||
        !AreEqual(type.shape[0], query.shape[0]) || !AreEqual(type.shape[1], heads.shape[1]) ||
        !AreEqual(type.shape[3], query.shape[3])) {
      return false;
    }
  }
  if (call.has("attn_mask")) {
    const Type& mask = call.tensor("attn_mask");
    if (mask.requires_grad || (mask.rank() != 2 && mask.rank() != 4)) return false;
  }
  return call.number("dropout_p") == 0;
}

// The flash kernel works with the positions outside the heads.
Type PositionsFirst(const Invocation& call, DType dtype, const Shape& shape) {
  if (shape.size() < 3) Fail("its operands must be 4-d");
  Type type = call.Fresh(dtype, shape);
  std::vector<int> order = AxisRange(0, type.rank());
  std::swap(order[1], order[2]);
  type.strides = StridesInOrder(shape, order);
  return type;
}

Type LikeQuery(const Invocation& call) {
  Type output = call.Fresh(call.tensor("query").dtype, AttentionShape(call));
  if (output.shape != call.tensor("query").shape) GiveUp("the output is not shaped like the query");
  output.strides = PreservedStrides(call.tensor("query"));
  return output;
}

Results AttentionType(const Invocation& call) {
  Type output = call.Fresh(call.tensor("query").dtype, AttentionShape(call));
  if (output.device == "cpu") return {RunsFlash(call) ? LikeQuery(call) : output};
  // Where PyTorch chose otherwise, the strides that it recorded count, and the call stays as it is.
  const CudaKernel kernel = ChooseCudaKernel(call);
  const Size& depth = output.shape.back();
  if (!output.device.starts_with("cuda") || !depth.is_constant() ||
      (kernel == CudaKernel::kFlash && !ExactDiv(depth, 8))) {
    GiveUp("the strides depend on which kernel the GPU chooses");
  }
  if (kernel == CudaKernel::kEfficient) output.strides = PositionsFirstStrides(output.shape);
  return {kernel == CudaKernel::kFlash ? LikeQuery(call) : output};
}

Results FlashType(const Invocation& call) {
  const Type output = LikeQuery(call);
  if (output.rank() != 4) Fail("its operands must be 4-d");
  const Shape rows(output.shape.begin(), output.shape.end() - 1);
  return {output, PositionsFirst(call, std::max(output.dtype, DType::kFloat32), rows)};
}

Results FlashBackwardType(const Invocation& call) {
  const Results forward = FlashType(call);
  for (const char* name : {"grad_out", "out"}) CheckShape(call, name, forward[0].shape);
  CheckShape(call, "logsumexp", forward[1].shape);
  Results results;
  for (const char* name : {"query", "key", "value"}) {
    results.push_back(PositionsFirst(call, call.tensor(name).dtype, call.tensor(name).shape));
  }
  return results;
}

constexpr std::string_view kFlash = "_scaled_dot_product_flash_attention_for_cpu";
constexpr std::string_view kFlashBackward = "_scaled_dot_product_flash_attention_for_cpu_backward";

Arg EmitFlash(Builder& builder, const Invocation& call, const Arg& mask) {
  return builder.Emit(kFlash, {call["query"], call["key"], call["value"], call["dropout_p"],
                               call["is_causal"], mask, call["scale"]});
}

Arg EmitFlashBackward(Builder& builder, const Invocation& call, const Arg& grad,
                      const Args& results) {
  return builder.Emit(kFlashBackward,
                      {grad, call["query"], call["key"], call["value"], results[0], results[1],
                       call["dropout_p"], call["is_causal"], call["attn_mask"], call["scale"]});
}

// The kernel takes its probabilities as exp(score - logsumexp). With rounded scores and the exact
// logsumexp they would not add up to one, by a factor that grows exponentially with the scores.
Arg RepeatForward(Builder& builder, const Invocation& call) {
  return EmitFlashBackward(builder, call, call["grad_out"],
                           EmitFlash(builder, call, call["attn_mask"]).items());
}

// What to add to the scores.
Arg AdditiveMask(Builder& builder, const Invocation& call) {
  if (!call.has("attn_mask") || call.tensor("attn_mask").dtype != DType::kBool)
    return call["attn_mask"];
  const Term mask(builder, call["attn_mask"]);
  return mask.Call("where.Scalar", 0.0, kMaskedScore).Cast(call.tensor("query").dtype);
}

// Gives each query head the key or value head of its group.
Term ForEachQueryHead(const Invocation& call, const Term& x) {
  if (!call.flag("enable_gqa")) return x;
  Shape shape = x.type().shape, grouped = shape;
  const Size& heads = call.tensor("query").shape.end()[-3];
  grouped.insert(grouped.end() - 2, FloorDiv(heads, std::exchange(shape.end()[-3], heads)));
  if (shape == x.type().shape) return x;
  // Even one head is copied, as in PyTorch, so that the backward does not need the operand itself.
  return Term(x.builder(), x.builder().Expand(x.Call("unsqueeze", -3), grouped))
      .Call("clone", Arg::MemoryFormat("contiguous_format"))
      .Reshape(shape);
}

Arg ChooseKernel(Builder& builder, const Invocation& call) {
  const CudaKernel kernel = ChooseCudaKernel(call);
  if (kernel == CudaKernel::kFlash) return EmitCudaFlash(builder, call);
  if (kernel == CudaKernel::kEfficient) {
    const Term key = ForEachQueryHead(call, {builder, call["key"]});
    const Term value = ForEachQueryHead(call, {builder, call["value"]});
    return EmitEfficient(call, key, value, AdditiveMask(builder, call));
  }
  if (call.input().device != "cpu" || !RunsFlash(call)) return AttendStepwise(builder, call);
  return EmitFlash(builder, call, AdditiveMask(builder, call)).items().front();
}

// On a GPU the caller, the card and cuDNN all have a say in the kernel, and so in the result's
// strides. Whichever gave the siblings theirs gives them to the batch too, if its query has them.
Arg BatchOnGpu(Builder& builder, const Siblings& siblings) {
  const Type one = InferResults(builder.ops(), siblings).front();
  const auto attend = [&](Term query, const Term& key, const Term& value, const Arg& mask) {
    const auto is_laid_out = [&](Type type) {
      type.strides = PreservedStrides(type);
      Type wanted = type;
      wanted.strides =
          (one.is_contiguous() ? ContiguousStrides : PositionsFirstStrides)(type.shape);
      return SameStrides(type, wanted);
    };
    if (ByteWidth(one.dtype) == 2 && !is_laid_out(query.type())) {  // Only these follow the query.
      std::vector<int> order = AxisRange(0, query.type().rank());
      if (!one.is_contiguous()) std::swap(order.end()[-3], order.end()[-2]);
      const Term copy = Term(builder, builder.Permute(query, order))
                            .Call("clone", Arg::MemoryFormat("contiguous_format"));
      query = {builder, builder.Permute(copy, order)};
    }
    Arg all = EmitWith(builder, siblings,
                       {{"query", query}, {"key", key}, {"value", value}, {"attn_mask", mask}});
    if (!is_laid_out(builder.tensor(all))) GiveUp("the GPU would choose another kernel for them");
    return all;
  };
  return AttendTogether(builder, siblings, "attn_mask", std::max(one.rank(), 3), attend);
}

Arg BatchAttention(Builder& builder, const Siblings& siblings) {
  if (siblings.input().device != "cpu") return BatchOnGpu(builder, siblings);
  const auto attend = [&](const Term& query, const Term& key, const Term& value, const Arg& mask) {
    return EmitWith(builder, siblings,
                    {{"query", query}, {"key", key}, {"value", value}, {"attn_mask", mask}});
  };
  return AttendTogether(builder, siblings, "attn_mask", std::ssize(AttentionShape(siblings)),
                        attend);
}

void DrawsForDropout(const Invocation& call, Effects& effects) {
  effects.random = call.number("dropout_p") > 0;
}

double AttentionCost(const Invocation& call, const Type& /*result*/) {
  return 4 * (call.tensor("query").numel() * call.tensor("key").shape.end()[-2]).Estimate();
}

}  // namespace

// With fewer key heads than query heads, each serves a run of consecutive ones.
Shape AttentionShape(const Invocation& call) {
  const Type& query = call.tensor("query");
  Shape key = call.tensor("key").shape, value = call.tensor("value").shape;
  if (query.rank() < 2 || key.size() < 2 || value.size() < 2) Fail("its operands need two axes");
  CheckMatmulOperands(query, call.tensor("key"));
  CheckMatmulOperands(query, call.tensor("value"));
  if (!call.has("enable_gqa") || call.flag("enable_gqa")) {
    for (Shape* shape : {&key, &value}) {
      if (query.rank() < 3 || shape->size() < 3) Fail("its operands need an axis of heads");
      const Size& heads = query.shape.end()[-3];
      if (!AssumeEqual(Mod(heads, std::exchange(shape->end()[-3], heads)), 0)) {
        Fail("the {} query heads do not divide into groups", heads);
      }
    }
  }
  std::swap(key.end()[-2], key.back());
  const Shape scores = MatmulShape(query.shape, key);
  if (call.has("attn_mask")) CheckExpands(call.tensor("attn_mask").shape, scores);
  return MatmulShape(scores, value);
}

// In float32 at least.
Arg AttendStepwise(Builder& builder, const Invocation& call) {
  const Type& query = call.tensor("query");
  const auto widened = [&](const char* name) {
    return Term(builder, call[name]).Cast(std::max(query.dtype, DType::kFloat32));
  };
  const double scale =
      call.has("scale") ? call.number("scale") : 1 / std::sqrt(query.shape.back().constant());
  // Both factors are scaled, so the backward needs neither operand itself.
  const double root = std::sqrt(std::abs(scale));
  Term scores = (widened("query") * std::copysign(root, scale))
                    .Call("matmul", ForEachQueryHead(call, widened("key") * root).Transposed());
  if (call.has("attn_mask")) scores = scores + AdditiveMask(builder, call);
  if (call.flag("is_causal")) {
    const Shape& shape = scores.type().shape;
    const Term all =
        scores.Call("new_ones", Arg::List({shape.end()[-2], shape.back()}), DType::kBool);
    scores = scores.Call("masked_fill.Scalar", all.Call("triu", 1), kMaskedScore);
  }
  const Term weights = scores.Call("_safe_softmax", -1).Call("dropout", call["dropout_p"], true);
  return weights.Call("matmul", ForEachQueryHead(call, widened("value"))).Cast(query.dtype);
}

Shape PositionsFirstStrides(const Shape& shape) {
  std::vector<int> order = AxisRange(0, static_cast<int>(shape.size()));
  std::swap(order.end()[-3], order.end()[-2]);
  return StridesInOrder(shape, order);
}

// The fused kernels take four axes, so siblings that have four already share the first.
Arg AttendTogether(Builder& builder, const Siblings& siblings, const char* mask, int rank,
                   const Attender& attend) {
  if (siblings.number("dropout_p") != 0) GiveUp("it draws random numbers");
  const Shape output = AttentionShape(siblings);
  const auto concat = [&](const char* name) -> Term {
    if (!siblings.has(name)) return {builder, Arg()};
    if (siblings.tensor(name).rank() <= 2 && output.size() > 2 && siblings.shared(name))
      return {builder, siblings[name]};
    const Arg stacked = StackedToRank(builder, siblings, name, rank);
    // One more axis may let a fused kernel run, which saves its operands themselves.
    if (rank < 4) return {builder, CopyForBackward(builder, siblings, stacked)};
    if (rank > 4) return {builder, stacked};
    Shape shape = builder.tensor(stacked).shape;
    shape[1] = output[0];
    const Arg expanded = builder.Expand(stacked, shape);
    shape[1] *= shape[0];
    return {builder, builder.Reshape(expanded, Shape(shape.begin() + 1, shape.end()))};
  };
  const Term query = concat("query"), key = concat("key"), value = concat("value");
  return builder.Reshape(attend(query, key, value, concat(mask)), StackedShape(siblings, output));
}

void AddAttentionOps(OpTable& table) {
  table
      .Add(
          "aten.scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, "
          "Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, "
          "float? scale=None, bool enable_gqa=False) -> Tensor")
      .Spelled("torch.nn.functional.scaled_dot_product_attention")
      .Typed(AttentionType, StrideUse::kObserved)
      .Evaluated(AttentionKernel)
      .TrainedAs(ChooseKernel)
      .Is(Trait::kAttention)
      .WithOverhead(3.5)
      .Batched(Family::kAttention, BatchAttention)
      .WithEffects(DrawsForDropout)
      .Costing(AttentionCost)
      .UnderAutocast(Autocast::kLower)
      .ToleratesRounding({"query", "key", "value"});
  Op& flash = table.Add(
      "aten._scaled_dot_product_flash_attention_for_cpu(Tensor query, Tensor key, "
      "Tensor value, float dropout_p=0.0, bool is_causal=False, *, Tensor? attn_mask=None, "
      "float? scale=None) -> (Tensor, Tensor)");
  flash.Typed(FlashType, StrideUse::kObserved)
      .Evaluated(AttentionKernel)
      .WithEffects(DrawsForDropout)
      .Costing(AttentionCost)
      .Differentiable(1, {"query", "key", "value"})
      .Derived("query key value",
               [](const Pullback& p) {
                 return EmitFlashBackward(p.builder(), p, p.grad(), {p.result(), p.result(1)});
               })
      .ToleratesRounding({"query", "key", "value"});
  Op& backward = table.Add(
      "aten._scaled_dot_product_flash_attention_for_cpu_backward(Tensor grad_out, "
      "Tensor query, Tensor key, Tensor value, Tensor out, Tensor logsumexp, float dropout_p, "
      "bool is_causal, *, Tensor? attn_mask=None, float? scale=None) -> "
      "(Tensor, Tensor, Tensor)");
  backward.Typed(FlashBackwardType, StrideUse::kObserved)
      .Evaluated(AttentionBackwardKernel)
      .WithEffects(DrawsForDropout)
      .Costing([](const Invocation& call, const Type& result) {
        return 2.5 * AttentionCost(call, result);  // Five products instead of two.
      })
      .ToleratesRounding({"grad_out", "query", "key", "value", "out"})
      .RoundedAs(RepeatForward);
  AddCudaAttentionOps(table, flash, backward);
}

}  // namespace graphopt
