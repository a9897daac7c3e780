// Operands and results that may be None, as a layer's bias and its gradient may.
#pragma once

#include "ops/op.h"

namespace graphopt {

// Fails if the operand is given, and surely has another shape.
void CheckShape(const Invocation& call, const char* name, const Shape& shape);

// The operand's elements, or `count` times `otherwise`.
Elements ReadOr(const Evaluation& call, const char* name, int64_t count, double otherwise);

// Replaces the results that `output_mask` switches off with None.
Results MaskResults(const Invocation& call, Results results);

// For a definition: its results as a list, with None and the dtypes as in `types`.
Arg MaskedAs(const Results& types, const std::vector<Term>& results);

// A result that is None reaches a kernel as a 0-d tensor, which these gradients never are.
inline bool IsWanted(const Tensor& result) { return !result.shape.empty(); }
void WriteIfWanted(const Tensor& result, const Elements& elements);

}  // namespace graphopt
