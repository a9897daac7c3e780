// Steps as a flat list of kernel calls, over offsets in one scratch tile.
#pragma once

#include <array>
#include <vector>

#include "runtime/steps.h"

namespace graphopt::tiles {

// What an instruction's addresses count from. Each of `Schedule::weights` follows these.
enum Base : int { kNowhere, kScratch, kConstants, kSums, kStash, kFirstWeight };

// Its strides are in floats: that of the result, and those of the operands.
struct Loop {
  int64_t count = 1;
  std::array<int64_t, kPlaces> strides = {};
};
using LoopNest = std::vector<Loop>;

struct Instruction {
  struct Address {
    int32_t base = kNowhere, offset = 0;
  };
  Step::Kind kind;
  int32_t index = 0;  // Of its transfer, or of its table.
  std::array<Address, kPlaces> addresses;
  Loops kernel_loops;
  LoopNest outer_loops;
};

// Each thread sums a weight's gradient in a layout that suits the kernel. This adds such sums to
// the gradient: the loops step through it, and through them.
struct Flush {
  int gradient;
  int64_t gradient_offset, sums_offset;
  LoopNest loops;
};

struct Schedule {
  explicit Schedule(Steps steps);

  std::vector<Instruction> instructions;
  std::vector<Flush> flushes;
  std::vector<Table> tables;
  std::vector<float> constants;
  std::vector<Slot> weights, weight_gradients, transfers;
  int64_t scratch_floats = 0, sums_floats = 0, stash_floats = 0;  // The last are of one tile.
  // A row takes as long as this many flops of a matmul.
  double flops_per_row = 0;
};

}  // namespace graphopt::tiles
