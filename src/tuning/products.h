// The matrix products of a graph, as Inductor's lookup table names them.
#pragma once

#include <string>
#include <vector>

#include "tuning/tiles.h"

namespace graphopt {

struct ProductCall {
  Matmul product;  // A symbolic size goes by its example.
  std::string lookup_key;
  bool has_static_k = false;
};

// In the order of the graphs, with each key once.
std::vector<ProductCall> FindProducts(const Module& module);

// Inductor's list of entries for one key, as JSON.
std::string WriteLookupEntries(const ProductCall& call, const std::vector<Tiles>& settings);

}  // namespace graphopt
