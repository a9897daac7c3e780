// A table's matmul settings, fitted to one target for the matmuls of one graph.
#pragma once

#include <string>
#include <vector>

#include "backends/tuning/log.h"
#include "backends/tuning/matmuls.h"
#include "backends/tuning/table.h"

namespace graphopt {

struct FittedMatmul {
  std::vector<Tiles> settings;
  Contest contest;  // A choice for each entry that matches, named by its place.
};

FittedMatmul FitMatmul(const TuningTable& table, const Matmul& matmul, const Target& target);

struct FittedTable {
  // A complete entry for each setting of each matmul, and then those that serve other matmuls.
  TuningTable table;
  std::string lookup_table;  // Inductor's, as JSON.
  std::vector<Contest> contests;
};

FittedTable FitTable(const TuningTable& table, const Module& module, const Target& target);

}  // namespace graphopt
