// Emits the calls that pack a tensor into FP8, and unpack it.
#pragma once

#include "ops/invocation.h"

namespace graphopt {

struct Fp8Codec {
  DType format;
  bool is_scaled;

  // The FP8 tensor, followed by its fp32 scales if it is scaled.
  Args Encode(Builder& builder, const Arg& x) const;
  Arg Decode(Builder& builder, const Args& stored, DType dtype) const;
};

}  // namespace graphopt
