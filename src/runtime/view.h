// One row's elements of a tensor, as strides over a buffer. Slices, permutes and broadcasts change
// a view and move no data.
#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "ir/type.h"

namespace graphopt::tiles {

using Extents = absl::InlinedVector<int64_t, 4>;

// In a region's body the number of rows is the one symbolic size, so a type shows its row axis.
// Undecided if there are several, or if the rows share their axis with something else.
std::optional<int> RowAxis(const Type& type);
// The shape of one row, with a one for the row axis.
Extents ExtentsOf(const Type& type);
Extents Broadcast(Extents a, const Extents& b);

struct View {
  int buffer = 0;
  int64_t offset = 0;
  Extents extents, strides;

  static View Dense(int buffer, Extents extents, int64_t offset = 0);

  bool operator==(const View&) const = default;

  int rank() const { return static_cast<int>(extents.size()); }
  int64_t count() const;
  bool is_dense() const;
  // How many axes go over the same elements again.
  int CountRepeatingAxes() const;

  View In(int other_buffer) const { return {other_buffer, offset, extents, strides}; }
  View BroadcastTo(const Extents& target) const;
  View Narrow(int axis, int64_t start, int64_t length, int64_t step = 1) const;
  View Squeeze(int axis) const;
  View Permute(const std::vector<int>& order) const;
  // Empty if only a copy can have those extents.
  std::optional<View> Reshape(const Extents& target) const;
};

}  // namespace graphopt::tiles
