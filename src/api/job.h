// One run of a pipeline, and what it has to say for itself.
#pragma once

#include <string>

#include "eval/check.h"
#include "explain/optimization_record.h"
#include "plugin/catalog.h"
#include "rewrite/memory_budget.h"

namespace graphopt {

struct Report;

// Under a memory budget. The peaks are in bytes.
struct PlannedStep {
  MemoryBudget budget;
  double peak_before = 0, peak_after = 0;
};

struct Job {
  std::vector<Phase> phases;  // One, or two if it differentiated.
  bool has_backward = false;
  std::optional<MemoryProfile> differentiated;  // Of the pair that it made, as it first was.
  std::optional<PlannedStep> planned;
  PipelineResult pipeline;
  int64_t rewrites = 0;
  std::optional<std::string> reached_limit;  // A warning that names the last rewrite allowed.
  std::vector<std::pair<std::string, std::string>>
      dumps;  // For `dump_passes`: a pass, and its graph.
};

// Immutable, so threads may share it.
const Catalog& BuiltInCatalog();

// The job points into the catalog. Legalizing makes a graph one for inference, unless it is
// trained.
Job RunJob(Module& module, const Catalog& catalog, const Settings& settings,
           PassObservers observers = {}, std::stop_token stop = {},
           KeptRemarks kept = KeptRemarks::kAll);

// Where only `actual` is a training program, `expected` is differentiated as it stands. It
// gets the packs of `actual` likewise, and is frozen if that is for inference.
Comparison CompareAsPrograms(const Catalog& catalog, const Module& expected, const Module& actual,
                             Numerics numerics, uint64_t seed, const GivenData& given = {});

Report ToReport(const Job& job, const Module& module);
std::string Summarize(const Job& job);
std::string WriteStatistics(const Job& job);

}  // namespace graphopt
