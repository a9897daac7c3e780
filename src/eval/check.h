// Runs two modules on the same seeded inputs with the reference evaluator, and compares them.
#pragma once

#include <string>
#include <vector>

#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

struct Comparison {
  size_t compared = 0;  // Results, written inputs and gradients whose values were compared.
  std::vector<std::string> differences;
  std::vector<std::string> unchecked;  // What could not be evaluated, and why.
};

Comparison Compare(const OpTable& ops, const Module& expected, const Module& actual,
                   Numerics numerics, uint64_t seed);

}  // namespace graphopt
