// A table's matmul settings, fitted to one target for the products of one graph.
#pragma once

#include <string>
#include <vector>

#include "tuning/log.h"
#include "tuning/products.h"
#include "tuning/table.h"

namespace graphopt {

struct FittedProduct {
  std::vector<Tiles> settings;
  Contest contest;  // A choice for each entry that matches, named by its place.
};

FittedProduct FitProduct(const TuningTable& table, const Matmul& product, const Target& target);

struct FittedTable {
  // A complete entry for each setting of each product, and then those that serve other products.
  TuningTable table;
  std::string lookup_table;  // Inductor's, as JSON.
  std::vector<Contest> contests;
};

FittedTable FitTable(const TuningTable& table, const Module& module, const Target& target);

}  // namespace graphopt
