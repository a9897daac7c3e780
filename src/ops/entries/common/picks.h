// What the ops that read or write the elements at given positions have in common.
#pragma once

#include "ops/op_table.h"

namespace graphopt {

// Some elements of `self`, by their row-major positions in it. They form a tensor of `shape`.
struct Picks {
  Dims shape;
  Elements positions;
};

// A tensor of this shape whose elements are their own row-major positions.
Tensor RowMajorPositions(const Shape& shape);

void CheckIndex(double index, int64_t low, int64_t length);
void CheckIndexDType(const Type& index);

// Stores the picked elements of `self` in `result`.
void GatherPicks(const Evaluation& call, const Picks& picks, const Tensor& result);

// Stores `self` in `result`, with the picked elements replaced or increased by `values`.
void ScatterPicks(const Evaluation& call, const Picks& picks, const Elements& values,
                  bool accumulate, const Tensor& result);

}  // namespace graphopt
