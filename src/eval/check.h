// Runs two modules on the same seeded inputs with the reference evaluator, and compares them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/stored_tensor.h"
#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

struct Comparison {
  size_t compared = 0;  // Results, written inputs and gradients whose values were compared.
  std::vector<std::string> differences;
  std::vector<std::string> unchecked;  // What could not be evaluated, and why.
};

// Autograd promises neither a gradient's strides, nor that it shares no storage with another. So
// they are a program's own only once it has a backward, and count only between two such programs.
enum class GradientLayouts : uint8_t { kCompared, kFree };

// Real data in place of seeded, by the names of the nodes. The programs need not have the same
// weights, if all of those are given: one may hold what the other computes.
struct GivenData {
  StoredTensors weights;
  std::optional<StoredTensors> inputs;
};

Comparison Compare(const OpTable& ops, const Module& expected, const Module& actual,
                   Numerics numerics, uint64_t seed,
                   GradientLayouts layouts = GradientLayouts::kCompared,
                   const GivenData& given = {});

}  // namespace graphopt
