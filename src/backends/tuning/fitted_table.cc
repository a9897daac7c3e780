#include "backends/tuning/fitted_table.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

namespace graphopt {

FittedMatmul FitMatmul(const TuningTable& table, const Matmul& matmul, const Target& target) {
  FittedMatmul fitted{.contest = {ToString(matmul)}};
  for (const MatmulEntry* entry : table.EntriesFor(matmul)) {
    const Fitting fitting = Fit(entry->tiles, matmul, target);
    Contest::Choice& choice = fitted.contest.choices.emplace_back(
        Contest::Choice{entry->place, fitting.report, {}, fitting.is_notable});
    if (!fitting.tiles) continue;
    if (std::ranges::count(fitted.settings, *fitting.tiles) == 0) {
      fitted.settings.push_back(*fitting.tiles);
    } else {
      choice.outcome += "; that repeats an earlier setting";
    }
  }
  return fitted;
}

FittedTable FitTable(const TuningTable& table, const Module& module, const Target& target) {
  FittedTable result{.table = {table.decisions, table.otherwise}};
  std::map<Matmul, std::vector<Tiles>> settings;
  std::set<const MatmulEntry*> used;
  const auto fit = [&](const Matmul& matmul) -> const std::vector<Tiles>& {
    const auto [known, is_new] = settings.try_emplace(matmul);
    if (!is_new) return known->second;
    FittedMatmul fitted = FitMatmul(table, matmul, target);
    for (const MatmulEntry* entry : table.EntriesFor(matmul)) used.insert(entry);
    for (const Tiles& tiles : fitted.settings) result.table.matmuls.push_back({matmul, tiles});
    if (!fitted.contest.choices.empty()) result.contests.push_back(std::move(fitted.contest));
    return known->second = std::move(fitted.settings);
  };

  std::vector<std::string> lines;
  for (const MatmulCall& call : FindMatmuls(module)) {
    if (const std::vector<Tiles>& tiles = fit(call.matmul); !tiles.empty())
      lines.push_back(
          fmt::format("\n  \"{}\": {}", call.lookup_key, WriteLookupEntries(call, tiles)));
  }
  result.lookup_table = fmt::format("{{{}\n}}\n", fmt::join(lines, ","));

  Contest unused{"not in the lookup table"};
  for (const MatmulEntry& entry : table.matmuls) {
    if (used.contains(&entry)) continue;
    unused.choices.push_back(
        {entry.place, "it is the closest entry for no matmul of the optimized graph", {}, true});
  }
  if (!unused.choices.empty()) result.contests.push_back(std::move(unused));
  for (const MatmulEntry& entry : table.matmuls) {
    if (!entry.matmul.is_complete()) {
      result.table.matmuls.push_back(entry);
    } else if (!used.contains(&entry)) {
      fit(entry.matmul);
    }
  }
  return result;
}

}  // namespace graphopt
