// The bytes that are live at each call of a graph, or of a forward and then its backward.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "ir/module.h"

namespace graphopt {

// Inputs and weights are the caller's, and count apart from the rest.
struct MemoryProfile {
  struct Point {
    int64_t call;
    double bytes;
    OriginId origin;  // Of that call.
  };
  // Buffers that are alike in all of this but their origins.
  struct Holding {
    enum class Role : uint8_t { kTemporary, kSaved, kResult, kGradient };
    static constexpr std::array<std::string_view, 4> kRoleNames = {"temporary", "saved", "result",
                                                                   "gradient"};
    Role role;
    std::string op, type;
    LocationId location;
    OriginId origin;  // Of the first.
    int64_t count = 0;
    double bytes = 0;  // Of all together.
  };

  std::vector<Point> curve;     // A long one is thinned to the ups and downs of each stretch.
  int64_t backward_begins = 0;  // Its first call, or 0 without a backward.
  double input_bytes = 0;
  std::vector<Holding> at_peak;  // The largest first. Of very many, the smallest are left out.
};

MemoryProfile ProfileMemory(const Module& module);

}  // namespace graphopt
