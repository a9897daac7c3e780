// Seeded inputs for a graph.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "analysis/verify.h"
#include "eval/demands.h"
#include "eval/rng.h"
#include "eval/sizes.h"
#include "eval/value.h"
#include "formats/stored_tensor.h"
#include "ir/module.h"

namespace graphopt {

struct Inputs {
  std::vector<Value> placeholders;
  std::map<std::string, Value> attributes;  // What the caller supplies to `get_attr`, by target.
};

// Its name; but a pack is known by its members, since each run of the passes names it anew.
std::string IdentityOf(const Node& input);

// What is not drawn, by identity.
struct RealInputs {
  StoredTensors tensors;
  std::set<std::string> unshared;  // The weights that only one of two programs has, by identity.

  bool is_shared(const Node& input) const {
    return unshared.empty() || !unshared.contains(IdentityOf(input));
  }
};

// Data of the declared type for one placeholder or attribute, or a gap if there can be none.
Value MakeInput(const Module& module, const Graph& graph, NodeId id, const Demand& demand,
                const SizeBinding& sizes, Rng& rng);

// For the forward of `module`, which takes by position the inputs that it shares with `reference`.
// Equal arguments give equal data, in storage of its own.
Inputs MakeInputs(const Module& reference, const Module& module, const RealInputs& real,
                  const SizeBinding& sizes, uint64_t seed);

}  // namespace graphopt
