// What attention.cc, which has the composite op and the CPU's fused one, shares with
// cuda_attention.cc, which has PyTorch's fused kernels for CUDA.
#pragma once

#include "ops/op_table.h"

namespace graphopt {

// The shape of the result. It fails on operands that do not fit.
Shape AttentionShape(const Invocation& call);

// `scaled_dot_product_attention` as PyTorch computes it without a fused kernel.
Arg AttendStepwise(Builder& builder, const Invocation& call);

// The strides of a dense result that has the positions outside the heads.
Shape PositionsFirstStrides(const Shape& shape);

// Concatenates the siblings' operands along the batch, and has `attend` make the one call.
using Attender =
    std::function<Arg(const Term& query, const Term& key, const Term& value, const Arg& mask)>;
Arg AttendTogether(Builder& builder, const Siblings& siblings, const char* mask, int rank,
                   const Attender& attend);

// PyTorch's choice on CUDA, where cuDNN does not take the call and the caller has switched nothing
// off. cuDNN lays its result out as flash attention does.
enum class CudaKernel : uint8_t { kNone, kFlash, kEfficient };
CudaKernel ChooseCudaKernel(const Invocation& call);

// These give the composite's result. The efficient kernel's operands have no groups of heads, and
// its mask is added to the scores.
Arg EmitCudaFlash(Builder& builder, const Invocation& call);
Arg EmitEfficient(const Invocation& call, const Term& key, const Term& value, const Arg& mask);

// They take what they do not say themselves from the CPU's entries.
void AddCudaAttentionOps(OpTable& table, const Op& cpu_forward, const Op& cpu_backward);

}  // namespace graphopt
