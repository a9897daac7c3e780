// Reads and writes the rows of a table that a tile's indices name. Each lane has another row, so
// these are plain loops.
#pragma once

#include "ir/error.h"
#include "kernels/tiles/kernels.h"

namespace graphopt::tiles {

// A float holds each index of such a table exactly.
inline constexpr int64_t kMaxTableHeight = 1 << 24;

struct Table {
  int64_t height = 0, stride = 0;  // Of its rows.
  int64_t padding = -1;            // The row that gets no gradient.
};

struct BadIndex : Invalid {
  BadIndex() : Invalid("index out of range in self") {}
};

// Both take the indices from b, which has no inner stride, and return false if one is out of range.
// out[o, i] = a[o, i], in the row b[o] of the table there.
bool LookUp(const Table& table, const Loops& loops, const Pointers& start, int64_t rows);
// out[o, i] += a[o, i], in the row b[o] of the table there.
bool AddToTable(const Table& table, const Loops& loops, const Pointers& start, int64_t rows);

}  // namespace graphopt::tiles
