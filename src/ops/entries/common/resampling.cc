#include "ops/entries/common/resampling.h"

#include "ops/entries/common/definitions.h"

namespace graphopt {
namespace {

Term Weighted(const Term& x, int axis, const Source& source) {
  return source.weight ? x * Along(*source.weight, axis, x.type().rank()) : x;
}

}  // namespace

Term Resample(const Term& x, int axis, const Sources& sources) {
  std::optional<Term> sum;
  for (const Source& source : sources) {
    const Term term = Weighted(x.Call("index_select", axis, source.index), axis, source);
    sum = sum ? *sum + term : term;
  }
  return sum.value_or(x);
}

Term ResampleBack(const Term& y, int axis, const Size& length, const Sources& sources) {
  if (sources.empty()) return y;
  Type type = y.type();
  type.shape[axis] = length;
  Term sum = ZerosLike(y.builder(), type);
  for (const Source& source : sources)
    sum = sum.Call("index_add", axis, source.index, Weighted(y, axis, source));
  return sum;
}

// Keys's cubic convolution.
std::vector<Term> CubicWeights(const Term& fraction) {
  constexpr double kSlope = -0.75;
  const auto inner = [](const Term& d) { return (d * (kSlope + 2) - (kSlope + 3)) * d * d + 1; };
  const auto outer = [](const Term& d) { return (((d - 5) * d + 8) * d - 4) * kSlope; };
  return {outer(fraction + 1), inner(fraction), inner(1 - fraction), outer(2 - fraction)};
}

}  // namespace graphopt
