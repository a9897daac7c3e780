// What the evaluator holds for one value of a graph.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/tensor.h"

namespace graphopt {

// Why something could not be evaluated. All that depends on it shares the one object.
struct Gap {
  enum class Kind : uint8_t {
    kUnknown,   // The evaluator cannot tell what happens.
    kBadSizes,  // PyTorch would raise, whatever the data.
    kBadData,   // PyTorch would raise on these data.
  };
  Kind kind = Kind::kUnknown;
  std::string reason;  // Names the node.
};

// How far rounding in another order may move a value's elements.
struct Precision {
  double tolerance = 0;  // Relative: that of the coarsest dtype which went into the value.
  double floor = 0;      // The size that its elements would have, had no terms cancelled.
  int fp8_matmuls = 0;   // The most that lie on any one way to it.
};

struct Value {
  Type type;      // With constant sizes.
  Tensor tensor;  // If the type is a tensor's.
  Arg literal;    // Otherwise.
  Precision precision;
  // Views share one, and `detach` starts another, so a write can give only one of them a gradient.
  int history = 0;

  // If set, none of the above is. The value may then be a view of any of `may_share`.
  std::shared_ptr<const Gap> gap;
  std::vector<std::shared_ptr<Elements>> may_share;

  static Value Of(Arg literal);
  static Value Zeros(const Type& type) { return {.type = type, .tensor = Tensor::Allocate(type)}; }
  static Value Unknown(std::string reason);
};

}  // namespace graphopt
