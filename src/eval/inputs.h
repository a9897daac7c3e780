// Seeded inputs for a graph.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "analysis/verify.h"
#include "eval/demands.h"
#include "eval/rng.h"
#include "eval/sizes.h"
#include "eval/value.h"
#include "ir/module.h"

namespace graphopt {

struct Inputs {
  std::vector<Value> placeholders;
  std::map<std::string, Value> attributes;  // What the caller supplies to `get_attr`, by target.
};

// Data of the declared type for one placeholder or attribute, or a gap if there can be none.
Value MakeInput(const Module& module, const Graph& graph, NodeId id, const Demand& demand,
                const SizeBinding& sizes, Rng& rng);

// For the forward. Equal arguments give equal data, in storage of its own.
Inputs MakeInputs(const Module& module, const SizeBinding& sizes, uint64_t seed);

}  // namespace graphopt
