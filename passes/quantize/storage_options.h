// What the options of activation_quantization say about how saved tensors are stored.
#pragma once

#include <vector>

#include "passes/quantize/fp8_codec.h"
#include "rewrite/pass.h"

namespace graphopt {

struct StorageOptions {
  // Those of a Selection are among them.
  static std::vector<Option> Declared();

  // Throws Invalid for a bad option.
  explicit StorageOptions(const PassContext& context);

  bool Takes(const Type& type) const;

  Fp8Codec codec;
  bool repeats_attention, excludes_inputs;
  std::vector<DType> dtypes;
};

}  // namespace graphopt
