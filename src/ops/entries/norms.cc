#include "ops/entries/norms.h"

#include <algorithm>

namespace graphopt {

void CheckNormOperands(const Invocation& call, std::initializer_list<const char*> names,
                       const Shape& shape) {
  const DType dtype = call.tensor("input").dtype;
  if (CategoryOf(dtype) < Category::kFloat) Fail("it takes no {} input", Name(dtype));
  const auto may_match = [](const Size& a, const Size& b) {
    return ProveEqual(a, b) != Truth::kNo;
  };
  for (const char* name : names) {
    if (call.has(name) && !std::ranges::equal(call.tensor(name).shape, shape, may_match)) {
      Fail("'{}' must be {}, not {}", name, ToString(shape), ToString(call.tensor(name).shape));
    }
  }
}

DType StatisticsDType(const Invocation& call) {
  const Type& input = call.tensor("input");
  if (input.device != "cpu") return std::max(input.dtype, DType::kFloat32);
  for (const char* name : {"weight", "bias", "running_mean"}) {
    if (call.has(name)) return call.tensor(name).dtype;
  }
  return input.dtype;
}

Elements ReadOr(const Evaluation& call, const char* name, int64_t count, double otherwise) {
  return call.has(name) ? call.data(name).Read() : Elements(count, otherwise);
}

void Standardize(Elements& lane, double mean, double inverse_deviation) {
  for (double& x : lane) x = (x - mean) * inverse_deviation;
}

void UnstandardizeGradient(Elements& grad, const Elements& standardized, double inverse_deviation) {
  const double mean = Mean(grad);
  const double slope = Dot(grad, standardized) / static_cast<double>(grad.size());
  for (size_t i = 0; i < grad.size(); ++i) {
    grad[i] = (grad[i] - mean - slope * standardized[i]) * inverse_deviation;
  }
}

Results MaskResults(const Invocation& call, Results results) {
  const Args& mask = call["output_mask"].items();
  if (mask.size() != results.size()) Fail("output_mask must have {} flags", results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (ToNumber(mask[i]) == 0) results[i] = {.kind = Type::Kind::kNone};
  }
  return results;
}

void WriteIfWanted(const Tensor& result, const Elements& elements) {
  if (IsWanted(result)) result.Write(elements);
}

}  // namespace graphopt
