// The tuning table and its file: docs/tuning.md.
#pragma once

#include <string>
#include <vector>

#include "backends/tuning/policy.h"
#include "backends/tuning/tiles.h"

namespace graphopt {

struct MatmulEntry {
  Matmul matmul;  // What it leaves out may be anything.
  Tiles tiles;    // What it leaves out is completed.
  std::string place;
};

struct TuningTable {
  Decisions decisions;
  Policy otherwise = Policy::kEstimate;
  std::vector<MatmulEntry> matmuls;

  // Of the entries that match, those that leave out the least.
  std::vector<const MatmulEntry*> EntriesFor(const Matmul& matmul) const;
};

// Throws Invalid.
Policy ParsePolicy(std::string_view text);

// Takes a path or YAML. Throws Invalid, naming the line and the cause.
TuningTable LoadTable(const std::string& source);
std::string PrintTable(const TuningTable& table);

// Creates the file, or adds those that it lacks and keeps its comments. It is replaced atomically.
void AddDecisions(const std::string& path, Decisions decisions);

}  // namespace graphopt
