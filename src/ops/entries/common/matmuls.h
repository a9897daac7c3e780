// What matmul, linear and einsum share.
#pragma once

#include "ops/op.h"

namespace graphopt {

// The shape of torch.matmul's result. A vector counts as a row on the left and as a column on the
// right, and that axis is then dropped.
Shape MatmulShape(const Shape& a, const Shape& b);

// Fails unless two operands agree in dtype and device.
void CheckMatmulOperands(const Type& a, const Type& b);

// The flops of an op whose left operand is the parameter `left`.
std::function<double(const Invocation&, const Type&)> MatmulFlops(const char* left);

// `x` as a matrix, by merging the axes between its first `kept` ones and its last.
Arg MergeRows(Builder& builder, const Arg& x, int kept = 0);

// The result of `shape`, from a `matmul` that holds the transposes of its matrices.
Term TransposedResult(Builder& builder, const Arg& matmul, Shape shape);

// torch.matmul in terms of dot, mv, mm and bmm. As there, a matrix that requires a gradient is not
// repeated for each of a batch: the batch folds into the rows of one mm.
Arg EmitMatmul(Builder& builder, const Arg& a, const Arg& b);

// An operand of bmm with one entry for each sibling. A shared one is repeated, but not copied.
Arg OnePerSibling(Builder& builder, const Siblings& siblings, std::string_view name);

}  // namespace graphopt
