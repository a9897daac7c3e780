// What a training forward leaves for its backward, which computes all else again.
#pragma once

#include <utility>
#include <vector>

#include "runtime/steps.h"

namespace graphopt::tiles {

// Buffers of the forward's steps, which are numbered alike in every backward that starts with them.
class Stash {
 public:
  // Takes the operands that have rows, and then the results of the deepest matmuls, while all stays
  // well under the `saved_elements` that autograd would keep.
  Stash(Steps backward, size_t forward_steps, int64_t saved_elements);

  void AddToForward(Steps& steps) const;
  void AddToBackward(Steps& steps) const;

  // Where the elements of an operand with rows start. Empty if nothing reads it.
  std::optional<int64_t> PlaceOf(int operand) const;

 private:
  struct Entry {
    int buffer;
    int64_t place;
    int operand;  // Or -1.
  };

  std::vector<Entry> entries_;
  int64_t elements_ = 0;
};

}  // namespace graphopt::tiles
