// Padding, interpolation and patches all make each place of an axis a weighted sum of a few others.
#pragma once

#include <optional>
#include <vector>

#include "ops/pullback.h"

namespace graphopt {

// One term of the sum, as vectors with an element for each place of the result.
struct Source {
  Term index;
  std::optional<Term> weight;
};
using Sources = std::vector<Source>;

Term Resample(const Term& x, int axis, const Sources& sources);
// Its transpose, which gives an axis of `length`.
Term ResampleBack(const Term& y, int axis, const Size& length, const Sources& sources);

// Of the four neighbours of a position that lies `fraction` of the way from the second to the
// third.
std::vector<Term> CubicWeights(const Term& fraction);

}  // namespace graphopt
