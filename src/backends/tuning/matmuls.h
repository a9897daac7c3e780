// The matmuls of a graph, as Inductor's lookup table names them.
#pragma once

#include <string>
#include <vector>

#include "backends/tuning/tiles.h"
#include "ir/module.h"

namespace graphopt {

struct MatmulCall {
  Matmul matmul;  // A symbolic size goes by its example.
  std::string lookup_key;
  bool has_static_k = false;
};

// In the order of the graphs, with each key once.
std::vector<MatmulCall> FindMatmuls(const Module& module);

// Inductor's list of entries for one key, as JSON.
std::string WriteLookupEntries(const MatmulCall& call, const std::vector<Tiles>& settings);

}  // namespace graphopt
