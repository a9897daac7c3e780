// The numbers that a rule is tried on.
#pragma once

#include <vector>

#include "eval/rng.h"
#include "rules/example.h"

namespace graphopt::rules {

enum class Flavour : uint8_t {
  kOrdinary,
  kPositive,   // In the domain of roots and logarithms. Integers are valid indices.
  kSpecial,    // Zeros, ones, ties, and the numbers that the rule mentions.
  kOneZero,    // One tensor is all zeros.
  kNonFinite,  // Infinities and NaN among the special ones.
  kOneNonFinite,
  kLarge,
  kTiny,
  kFar,  // Floats lie close together, where exp overflows or vanishes. Integers are huge.
};
inline constexpr size_t kFlavours = 9;

struct Data {
  Flavour flavour;
  std::vector<Elements> tensors;  // In the example's order.

  bool is_finite() const;
};

Data DrawData(const Example& example, Flavour flavour, Rng& rng);

}  // namespace graphopt::rules
