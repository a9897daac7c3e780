// PyTorch's fused attention kernels for CUDA: flash, memory-efficient and cuDNN's. They compute
// what the CPU's kernel does, so their rules translate a call to that one's, and back.
#include <algorithm>
#include <cmath>
#include <map>

#include "ops/entries/attention.h"
#include "ops/entries/common/overloads.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

constexpr std::string_view kFlash = "_scaled_dot_product_flash_attention";
constexpr std::string_view kEfficient = "_scaled_dot_product_efficient_attention";
constexpr std::string_view kCudnn = "_scaled_dot_product_cudnn_attention";

// The kernels read rows in steps of 16 bytes, and a mask in steps of 8 elements.
constexpr int64_t kRowBytes = 16, kMaskStep = 8;
// The efficient kernel pads each head's logsumexp to a multiple of this.
constexpr int64_t kLogSumExpStep = 32;

Size RoundUp(const Size& size, int64_t step) {
  return ExactDiv(size, step) ? size : FloorDiv(size + (step - 1), step) * step;
}

bool HasAlignedRows(const Type& type, int64_t step) {
  const auto is_aligned = [&](const Size& stride) { return ExactDiv(stride, step).has_value(); };
  return type.strides.back() == 1 &&
         std::all_of(type.strides.begin(), type.strides.end() - 1, is_aligned);
}

Term PadRows(const Term& x, int64_t step) {
  Type padding = x.type();
  Size& length = padding.shape.back();
  length = RoundUp(length, step) - length;
  if (length == 0) return x;
  return Term(x.builder(), Arg::List({x, ZerosLike(x.builder(), padding)})).Call("cat", -1);
}

// A slice would be clamped to the padded length, which hides a symbolic one.
Term TrimRows(const Term& x, const Size& length) {
  const Size padding = x.type().shape.back() - length;
  if (padding == 0) return x;
  return {x.builder(),
          x.Call("split_with_sizes", Arg::List({length, padding}), -1).items().front()};
}

Term WithBatchAxis(const Term& x) { return x.type().rank() == 3 ? x.Call("unsqueeze", 0) : x; }

Term LikeQuery(const Invocation& call, const Term& output) {
  return call.tensor("query").rank() == 3 ? output.Call("squeeze.dim", 0) : output;
}

// A mask as the kernels take it: with aligned rows, and expanded to the scores' shape.
Arg AsBias(const Arg& mask, const Term& query, const Term& key) {
  if (mask.is_none()) return mask;
  Shape scores = query.type().shape;
  scores.back() = key.type().shape[2];
  Term bias(query.builder(), mask);
  if (!HasAlignedRows(bias.type(), kMaskStep)) {
    bias = PadRows(bias, kMaskStep);
    if (!HasAlignedRows(bias.type(), kMaskStep))
      bias = bias.Call("clone", Arg::MemoryFormat("contiguous_format"));
    bias = TrimRows(bias, scores.back());
  }
  return query.builder().Expand(bias, scores);
}

// Arguments by their parameters' names, which the kernels share but for two.
class NamedArgs {
 public:
  explicit NamedArgs(const Invocation& call) { Take(call); }

  void Take(const Invocation& call) {
    for (size_t i = 0; i < call.args().size(); ++i)
      (*this)[call.op().schema.parameters[i].name] = call.args()[i];
  }
  Arg& operator[](std::string_view name) {
    return args_[name == "attn_bias" ? "attn_mask" : name == "grad_out_" ? "grad_out" : name];
  }
  Args For(const Op& op) {
    Args args;
    for (const Parameter& parameter : op.schema.parameters) {
      const Arg& arg = (*this)[parameter.name];
      args.push_back(arg.is_none() ? parameter.fallback.value_or(Arg()) : arg);
    }
    return args;
  }

 private:
  std::map<std::string_view, Arg> args_;
};

bool Is(const Invocation& call, std::string_view kernel) {
  return call.op().name.starts_with(kernel);
}

Type LaidOut(const Invocation& call, const Type& like, const Shape& shape) {
  if (like.rank() != 4) Fail("its operands must be 4-d");
  Type type = call.Fresh(like.dtype, shape);
  if (!Is(call, kEfficient) && shape != like.shape)
    GiveUp("the output is not shaped like the query");
  type.strides = Is(call, kEfficient) ? PositionsFirstStrides(shape) : PreservedStrides(like);
  return type;
}

Results ForwardType(const Invocation& call) {
  const Type &query = call.tensor("query"), &value = call.tensor("value");
  if (call.flag("return_debug_mask")) GiveUp("the debug mask's shape depends on the kernel");
  if (query.rank() != 4 || value.rank() != 4) Fail("its operands must be 4-d");
  Shape rows(query.shape.begin(), query.shape.end() - 1), shape = rows;
  shape.push_back(value.shape[3]);
  const Type output = LaidOut(call, query, shape), seed = call.Fresh(DType::kInt64, {});
  if (Is(call, kEfficient)) {
    rows.back() = call.flag("compute_log_sumexp") ? RoundUp(rows.back(), kLogSumExpStep) : 0;
    return {output, call.Fresh(DType::kFloat32, rows), seed, seed};
  }
  if (Is(call, kCudnn)) rows.push_back(1);
  const Type none{.kind = Type::Kind::kNone};
  Results results = {output, call.Fresh(DType::kFloat32, rows), none, none};
  results.insert(results.end(), {Type::Int(query.shape[2]), Type::Int(value.shape[2])});
  if (Is(call, kCudnn)) {
    results.insert(results.end(), {seed, seed, none});
  } else {
    results.insert(results.end(), {call.Fresh(DType::kUInt64, {2}), call.Fresh(DType::kUInt64, {}),
                                   call.Fresh(query.dtype, {0})});
  }
  return results;
}

Results BackwardType(const Invocation& call) {
  Results results;
  for (const char* name : {"query", "key", "value"})
    results.push_back(LaidOut(call, call.tensor(name), call.tensor(name).shape));
  if (!Is(call, kEfficient)) return results;
  Type& bias = results.emplace_back(Type{.kind = Type::Kind::kNone});
  if (call.has("attn_bias") && ToNumber(call["grad_input_mask"].items().at(3)) != 0) {
    bias = call.Fresh(call.tensor("attn_bias").dtype, call.tensor("attn_bias").shape);
    Shape padded = bias.shape;
    padded.back() = RoundUp(padded.back(), 2 * kMaskStep);
    bias.strides = ContiguousStrides(padded);
  }
  return results;
}

void EvaluateAs(const Op& cpu, const Evaluation& call, absl::Span<Tensor> results) {
  const Size& length = call.tensor("query").shape[2];
  if (Is(call, kFlash) && call.flag("is_causal") && length != call.tensor("key").shape[2])
    GiveUp("the evaluator has no causal mask that ends in the last row");
  NamedArgs args(call);
  std::vector<Tensor> wanted(results.begin(), results.end());
  if (call.has("logsumexp")) {
    if (call.number("dropout_p") != 0) GiveUp("the evaluator cannot replay a kernel's dropout");
    args["logsumexp"] = call.machine().Emit("slice.Tensor", {call["logsumexp"], 2, 0, length});
  } else {
    wanted.resize(results[1].shape[2] == 0 ? 1 : 2);
    if (wanted.size() > 1) wanted[1] = results[1].Narrow(2, 0, length.constant());
  }
  cpu.kernel({cpu, args.For(cpu), call.machine(), call.mode()}, absl::MakeSpan(wanted));
}

Arg Gradients(const Op& backward, const Pullback& p) {
  NamedArgs args(p);
  const size_t seed = Is(p, kEfficient) ? 2 : 6;
  if (!Is(p, kFlash) && !p.flag("compute_log_sumexp")) GiveUp("it keeps no logsumexp");
  args["grad_out"] = p.grad();
  args["out"] = p.result();
  args["logsumexp"] = p.result(1);
  args["philox_seed"] = p.result(seed);
  args["philox_offset"] = p.result(seed + 1);
  args["max_q"] = p.tensor("query").shape[2];
  args["max_k"] = p.tensor("key").shape[2];
  if (Is(p, kEfficient))
    args["grad_input_mask"] = p.OutputMask({"query", "key", "value", "attn_bias"});
  return p.builder().Emit(backward, args.For(backward));
}

Arg BatchKernel(Builder& builder, const Siblings& siblings) {
  const auto attend = [&](const Term& query, const Term& key, const Term& value, const Arg& mask) {
    NamedArgs args(siblings);
    args["query"] = query;
    args["key"] = key;
    args["value"] = value;
    args["attn_bias"] = AsBias(mask, query, key);
    return builder.Emit(siblings.op(), args.For(siblings.op())).items().front();
  };
  return AttendTogether(builder, siblings, "attn_bias", 4, attend);
}

struct KernelPair {
  const Op &forward, &backward;
};

// Runs a rule that was written for the CPU's kernels, and makes its calls of those on CUDA's.
class Translator final : public Builder {
 public:
  Translator(Builder& builder, const Invocation& backward, KernelPair cpu, const Op& forward)
      : Builder(builder.ops()), builder_(builder), call_(backward), cpu_(cpu), forward_(forward) {}

  const Type& type(Ref ref) const override { return builder_.type(ref); }
  Arg Emit(const Op& op, Args given) override {
    if (&op != &cpu_.forward && &op != &cpu_.backward) return builder_.Emit(op, std::move(given));
    NamedArgs args(call_);
    args.Take({op, given, *this, call_.mode()});
    args["compute_log_sumexp"] = true;
    const Op& kernel = &op == &cpu_.forward ? forward_ : call_.op();
    return builder_.Emit(kernel, args.For(kernel));
  }

 private:
  Builder& builder_;
  const Invocation& call_;
  KernelPair cpu_;
  const Op& forward_;
};

// A repeated forward would drop other weights, so with dropout nothing is rounded.
void RoundOnlyWithoutDropout(Op& op) {
  op.rounding_condition = [inherited = op.rounding_condition](const Invocation& call) {
    return call.number("dropout_p") == 0 && (!inherited || inherited(call));
  };
}

// Each list of parameters leaves out the last, `scale`.
Op& AddKernel(OpTable& table, KernelPair cpu, std::string_view name, std::string_view parameters,
              std::string_view results, std::string_view backward_parameters,
              std::string_view gradients) {
  constexpr std::string_view kSchema = "aten.{}{}({}, *, float? scale=None) -> ({})";
  Op& forward = AddLike(table, cpu.forward, fmt::format(kSchema, name, "", parameters, results));
  Op& backward = AddLike(table, cpu.backward,
                         fmt::format(kSchema, name, "_backward", backward_parameters, gradients));
  const bool is_efficient = name == kEfficient;
  forward.derivatives.clear();
  forward.Typed(ForwardType, StrideUse::kObserved)
      .Evaluated(std::bind_front(EvaluateAs, std::cref(cpu.forward)))
      .Is(Trait::kAttention)
      .WithOverhead(3.5)
      .Batched(Family::kAttention, BatchKernel)
      .Differentiable(1)
      .Derived(is_efficient ? "query key value attn_bias" : "query key value",
               std::bind_front(Gradients, std::cref(backward)));
  backward.Typed(BackwardType, StrideUse::kObserved)
      .Evaluated(std::bind_front(EvaluateAs, std::cref(cpu.backward)))
      .RoundedAs([cpu, &forward](Builder& builder, const Invocation& call) {
        Translator translator(builder, call, cpu, forward);
        const Args args = NamedArgs(call).For(cpu.backward);
        return cpu.backward.rounding_form(translator, {cpu.backward, args, builder, call.mode()});
      });
  if (is_efficient) backward.rounding_tolerant.emplace_back("grad_out_");
  RoundOnlyWithoutDropout(forward);
  RoundOnlyWithoutDropout(backward);
  return forward;
}

}  // namespace

CudaKernel ChooseCudaKernel(const Invocation& call) {
  const Type &query = call.tensor("query"), &key = call.tensor("key");
  const Type& value = call.tensor("value");
  const int rank = query.rank(), width = ByteWidth(query.dtype);
  if (!query.device.starts_with("cuda") || !IsFloat(query.dtype) || (width != 2 && width != 4) ||
      (rank != 3 && rank != 4)) {
    return CudaKernel::kNone;
  }
  bool is_aligned = true;
  for (const Type* type : {&query, &key, &value}) {
    if (type->rank() != rank || type->numel() == 0 || type->strides.back() != 1 ||
        !type->shape.back().is_constant() || (rank == 4 && type->shape[0] != query.shape[0])) {
      return CudaKernel::kNone;
    }
    is_aligned &= HasAlignedRows(*type, kRowBytes / width) &&
                  type->shape.back().constant() * width % kRowBytes == 0;
  }
  const Size& heads = key.shape.end()[-3];
  if (heads != value.shape.end()[-3] ||
      (heads != query.shape.end()[-3] && heads != 1 && !call.flag("enable_gqa"))) {
    return CudaKernel::kNone;
  }
  if (call.has("attn_mask")) {
    const Type& mask = call.tensor("attn_mask");
    const bool fits = mask.rank() > 0 && mask.shape.back() == key.shape.end()[-2] &&
                      (mask.dtype == DType::kBool || mask.dtype == query.dtype);
    return is_aligned && fits && !call.flag("is_causal") ? CudaKernel::kEfficient
                                                         : CudaKernel::kNone;
  }
  // On cards with less shared memory, flash attention has no backward for the other depths. And its
  // causal mask ends in the last row, where the composite's starts in the first.
  const int64_t depth = query.shape.back().constant();
  const bool takes_depth =
      depth <= 192 || (depth > 224 && depth <= 256 && call.number("dropout_p") == 0);
  if (width == 2 && takes_depth && value.shape.back() == depth &&
      (is_aligned || depth * width % kRowBytes != 0) &&
      (!call.flag("is_causal") || query.shape.end()[-2] == key.shape.end()[-2])) {
    return CudaKernel::kFlash;
  }
  return is_aligned ? CudaKernel::kEfficient : CudaKernel::kNone;
}

Arg EmitCudaFlash(Builder& builder, const Invocation& call) {
  const Type& query = call.tensor("query");
  const int64_t depth = query.shape.back().constant();
  const auto operand = [&](const char* name) {
    return PadRows(WithBatchAxis({builder, call[name]}), kRowBytes / ByteWidth(query.dtype));
  };
  const Arg scale = call.has("scale") ? call["scale"] : Arg(1 / std::sqrt(depth));
  const Arg results =
      builder.Emit(kFlash, {operand("query"), operand("key"), operand("value"), call["dropout_p"],
                            call["is_causal"], /*return_debug_mask=*/false, scale});
  return LikeQuery(call, TrimRows({builder, results.items().front()}, depth));
}

Arg EmitEfficient(const Invocation& call, const Term& key, const Term& value, const Arg& mask) {
  Builder& builder = key.builder();
  const Term query = WithBatchAxis({builder, call["query"]});
  const auto for_each_head = [&](const Term& x) {
    const Term batched = WithBatchAxis(x);
    Shape shape = batched.type().shape;
    shape[1] = query.type().shape[1];
    return Term(builder, builder.Expand(batched, shape));
  };
  const Term keys = for_each_head(key);
  const Arg results =
      builder.Emit(kEfficient, {query, keys, for_each_head(value), AsBias(mask, query, keys),
                                /*compute_log_sumexp=*/true, call["dropout_p"], call["is_causal"],
                                call["scale"]});
  return LikeQuery(call, {builder, results.items().front()});
}

// PyTorch passes None for the backwards' `cum_seq_q`, `cum_seq_k` and `attn_bias`, although its own
// schemas do not say that it may.
void AddCudaAttentionOps(OpTable& table, const Op& cpu_forward, const Op& cpu_backward) {
  const KernelPair cpu{cpu_forward, cpu_backward};
  constexpr std::string_view kNine =
      "Tensor, Tensor, Tensor, Tensor, SymInt, SymInt, Tensor, Tensor, Tensor";
  constexpr std::string_view kThree = "Tensor, Tensor, Tensor";
  constexpr std::string_view kFour = "Tensor, Tensor, Tensor, Tensor";
  AddKernel(table, cpu, kFlash,
            "Tensor query, Tensor key, Tensor value, float dropout_p=0.0, bool is_causal=False, "
            "bool return_debug_mask=False",
            kNine,
            "Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, "
            "Tensor logsumexp, Tensor? cum_seq_q, Tensor? cum_seq_k, SymInt max_q, SymInt max_k, "
            "float dropout_p, bool is_causal, Tensor philox_seed, Tensor philox_offset",
            kThree)
      .UnderAutocast(Autocast::kLower);
  AddKernel(table, cpu, kEfficient,
            "Tensor query, Tensor key, Tensor value, Tensor? attn_bias, bool compute_log_sumexp, "
            "float dropout_p=0.0, bool is_causal=False",
            kFour,
            "Tensor grad_out_, Tensor query, Tensor key, Tensor value, Tensor? attn_bias, "
            "Tensor out, Tensor logsumexp, Tensor philox_seed, Tensor philox_offset, "
            "float dropout_p, bool[4] grad_input_mask, bool is_causal=False",
            kFour);
  AddKernel(table, cpu, kCudnn,
            "Tensor query, Tensor key, Tensor value, Tensor? attn_bias, bool compute_log_sumexp, "
            "float dropout_p=0.0, bool is_causal=False, bool return_debug_mask=False",
            kNine,
            "Tensor grad_out, Tensor query, Tensor key, Tensor value, Tensor out, "
            "Tensor logsumexp, Tensor philox_seed, Tensor philox_offset, Tensor? attn_bias, "
            "Tensor? cum_seq_q, Tensor? cum_seq_k, SymInt max_q, SymInt max_k, float dropout_p, "
            "bool is_causal",
            kThree);
}

}  // namespace graphopt
