// Which saved tensors the user's options ask to have quantized, and how.
#pragma once

#include <string>
#include <vector>

#include "pass/pass.h"
#include "passes/quantize/fp8_codec.h"

namespace graphopt {

std::vector<Option> QuantizationOptions();

class Selection {
 public:
  // Throws Invalid for a bad option.
  explicit Selection(PassContext& context);

  const Fp8Codec& codec() const { return codec_; }
  bool names_modules() const { return !included_.empty() || !excluded_.empty(); }
  bool Takes(const Type& type) const;
  // Each says nothing, or why not. `places` are where the tensor is made, and where it is read.
  Outcome CheckSize(const Type& type) const;
  Outcome CheckModules(const std::vector<LocationId>& places) const;
  // A pattern that is likely a typo: it matches no module of the program.
  std::vector<std::string> UnmatchedPatterns() const;

 private:
  PassContext& context_;
  Fp8Codec codec_;
  std::vector<DType> dtypes_;
  std::vector<std::string> included_, excluded_;
};

}  // namespace graphopt
