#include "ops/entries/common/optional_tensors.h"

#include <algorithm>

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

void WriteIfWanted(const Tensor& result, const Elements& elements) {
  if (IsWanted(result)) result.Write(elements);
}

}  // namespace graphopt
