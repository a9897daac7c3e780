// What embeddings and embedding bags share.
#pragma once

#include "ops/op.h"

namespace graphopt {

// The shape of the table.
const Shape& CheckLookup(const Type& weight, const Type& indices);
size_t CheckedRow(double index, size_t rows);

// torch.nn.functional counts a negative padding row from the end; for ATen, -1 means none.
Arg PaddingRow(const Invocation& call, const Arg& none);
// With `max_norm`, the rows that are looked up are first scaled down in place.
void Renormalize(Builder& builder, const Invocation& call);
void WritesIfRenormalizing(const Invocation& call, Effects& effects);

// The siblings' tables as one, each only once.
class ConcatenatedTables {
 public:
  // Undecided if that would change a gradient.
  ConcatenatedTables(Builder& builder, const Siblings& siblings);

  // The rows for `ids`, given the start and the height of the table of each. An id that is outside
  // its own table gets a row outside them all, so that it still raises.
  Arg Rows(const Arg& ids, const Arg& table_starts, const Arg& table_heights) const;

  Arg weight;
  Shape starts, heights;  // For each sibling.
  Size height;
  size_t count = 0;

 private:
  Builder& builder_;
};

}  // namespace graphopt
