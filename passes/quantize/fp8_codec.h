// Emits the calls that pack a tensor into FP8, and unpack it.
#pragma once

#include "ops/pullback.h"

namespace graphopt {

// What shares one scale.
enum class Scaling : uint8_t {
  kNone,
  kTensor,
  kRow,    // Or a run of short rows.
  kBlock,  // 32 neighbours in a row, as in MXFP8. The scale is a power of two, in an E8M0 byte.
};

inline bool IsQuantizable(DType dtype) {
  return dtype == DType::kBFloat16 || dtype == DType::kFloat16 || dtype == DType::kFloat32;
}

struct Fp8Codec {
  DType format;
  Scaling scaling;
  bool uses_kernels;  // Where we have some, a cast is one op of ours and not a dozen of ATen's.

  // The FP8 tensor, followed by its scales if it has any. Infinities come back.
  Args Encode(const Term& x) const;
  Term Decode(Builder& builder, const Args& stored, const Type& wide) const;

  // For `_scaled_mm`: a contiguous matrix, and a scale for each row. A matmul would read the
  // largest code as a number, so here an infinity becomes NaN.
  Args EncodeOperand(const Term& matrix) const;
};

}  // namespace graphopt
