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

struct Fp8Codec {
  DType format;
  Scaling scaling;

  // The FP8 tensor, followed by its scales if it has any.
  Args Encode(const Term& x) const;
  Term Decode(Builder& builder, const Args& stored, DType dtype) const;
};

}  // namespace graphopt
