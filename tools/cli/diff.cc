// `graphopt diff`.
#include <fmt/ranges.h>

#include <array>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>

#include "api/job.h"
#include "backends/tuning/fitted_table.h"
#include "tools/cli/commands.h"
#include "tools/cli/grid.h"

namespace graphopt::cli {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kNodesShown = 4;

// By pass and subject, which is a node of the input or a matmul: all that was done about it.
using Outcomes = std::map<std::pair<std::string, std::string>, std::multiset<std::string>>;

Outcomes Decide(Module module, const Catalog& catalog, const Settings& settings) {
  const Job job = RunJob(module, catalog, settings);
  Outcomes outcomes;
  for (const Remark& remark : job.pipeline.remarks) {
    std::string outcome =
        fmt::format("{} [{}]", remark.applied ? "applied" : "declined", remark.code);
    // The size of a group is part of the decision. Other messages hold estimates, which are not.
    if (remark.applied && !remark.pass->engine.empty()) outcome += " " + remark.message;
    outcomes[{remark.pass->name, std::string(module.InInput(remark.node).name)}].insert(outcome);
  }
  const TuningTable* table = settings.tuning_table();
  if (table == nullptr) return outcomes;
  for (const MatmulCall& call : FindMatmuls(module)) {
    const FittedMatmul fitted = FitMatmul(*table, call.matmul, *job.pipeline.target);
    if (fitted.contest.choices.empty()) continue;
    std::multiset<std::string> tiles;
    for (const Tiles& each : fitted.settings) tiles.insert(fmt::format("{{{}}}", ToString(each)));
    if (tiles.empty()) tiles.insert("rejected");
    outcomes[{"matmul settings", fmt::format("{{{}}}", ToString(call.matmul))}] = tiles;
  }
  return outcomes;
}

std::string Spell(const std::multiset<std::string>& outcomes) {
  std::vector<std::string> parts;
  for (auto each = outcomes.begin(); each != outcomes.end(); each = outcomes.upper_bound(*each)) {
    const size_t count = outcomes.count(*each);
    parts.push_back(count > 1 ? fmt::format("{} x {}", count, *each) : *each);
  }
  return parts.empty() ? "nothing" : fmt::to_string(fmt::join(parts, ", "));
}

struct Differences {
  size_t decisions = 0, changed = 0;
  std::string text;
  Json list = Json::array();

  void Add(const std::string& graph, const Point& point, const std::string& place, Outcomes a,
           Outcomes b) {
    for (const auto& [key, outcomes] : b) a.try_emplace(key);
    decisions += a.size();
    std::map<std::array<std::string, 3>, std::vector<std::string>> alike;
    for (const auto& [key, outcomes] : a) {
      if (outcomes != b[key])
        alike[{key.first, Spell(outcomes), Spell(b[key])}].push_back(key.second);
    }
    if (!alike.empty()) text += place + "\n";
    for (const auto& [change, subjects] : alike) {
      const auto& [pass, before, after] = change;
      const size_t shown = std::min(subjects.size(), kNodesShown);
      text += fmt::format(
          "  {} on {}{}\n    - {}\n    + {}\n", pass,
          fmt::join(absl::MakeSpan(subjects).first(shown), ", "),
          shown < subjects.size() ? fmt::format(" and {} more", subjects.size() - shown) : "",
          before, after);
      changed += subjects.size();
      for (const std::string& subject : subjects) {
        list.push_back({{"graph", graph},
                        {"sizes", point},
                        {"pass", pass},
                        {"subject", subject},
                        {"a", before},
                        {"b", after}});
      }
    }
  }
};

OptionFlags FlagsOf(const DiffArguments& arguments, size_t side) {
  const auto pick = [&](const std::vector<std::string>& values) {
    return values.empty() ? std::nullopt : std::optional(values[side % values.size()]);
  };
  OptionFlags flags = arguments.flags;
  flags.target = pick(arguments.targets);
  flags.table = pick(arguments.tables);
  if (const auto config = pick(arguments.configs)) flags.configs = {*config};
  return flags;
}

}  // namespace

int Commands::Diff(const DiffArguments& arguments) {
  if (std::max({arguments.configs.size(), arguments.targets.size(), arguments.tables.size()}) != 2)
    Fail("diff compares two sides: give --target, --config or --table twice, and none more often");
  const Settings a = SettingsFor(FlagsOf(arguments, 0)), b = SettingsFor(FlagsOf(arguments, 1));
  const std::vector<Point> points = ParseGrid(arguments.grid);
  Progress progress(logs_.is_quiet());
  Differences differences;
  for (const std::string& graph : arguments.inputs) {
    const Module module = Read(graph);
    for (size_t i = 0; i < points.size(); ++i) {
      const Point& point = points[i];
      const std::string place = point.empty() ? graph : graph + " at " + ToString(point);
      progress.Show(fmt::format("comparing shape {} of {}", i + 1, points.size()));
      At([&] { return place; },
         [&] {
           const Module sized = AtPoint(module, point, *catalog_.ops);
           differences.Add(graph, point, place, Decide(sized, catalog_, a),
                           Decide(sized, catalog_, b));
         });
    }
  }
  progress.End();
  if (arguments.as_json) {
    const Json json = {
        {"version", 1}, {"decisions", differences.decisions}, {"changes", differences.list}};
    differences.text = json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
  }
  Write("-", differences.text);
  std::cerr << fmt::format("{} of {} decisions changed\n", differences.changed,
                           differences.decisions);
  return differences.changed > 0 ? kDifferent : kSuccess;
}

}  // namespace graphopt::cli
