#include "ops/entries/common/optional_tensors.h"

#include <algorithm>

#include "ops/entries/common/definitions.h"

namespace graphopt {

void CheckShape(const Invocation& call, const char* name, const Shape& shape) {
  if (call.has(name) && !AssumeEqualShapes(call.tensor(name).shape, shape)) {
    Fail("'{}' must be {}, not {}", name, ToString(shape), ToString(call.tensor(name).shape));
  }
}

Elements ReadOr(const Evaluation& call, const char* name, int64_t count, double otherwise) {
  return call.has(name) ? call.data(name).Read() : Elements(count, otherwise);
}

Results MaskResults(const Invocation& call, Results results) {
  const Args& mask = call["output_mask"].items();
  if (mask.size() != results.size()) Fail("output_mask must have {} flags", results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    if (ToNumber(mask[i]) == 0) results[i] = {.kind = Type::Kind::kNone};
  }
  return results;
}

Arg MaskedAs(const Results& types, const std::vector<Term>& results) {
  Args masked(types.size());
  for (size_t i = 0; i < types.size(); ++i) {
    if (types[i].is_tensor())
      masked[i] = WithDenseStrides(results[i].Cast(types[i].dtype), types[i].strides);
  }
  return Arg::List(masked);
}

void WriteIfWanted(const Tensor& result, const Elements& elements) {
  if (IsWanted(result)) result.Write(elements);
}

}  // namespace graphopt
