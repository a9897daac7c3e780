// `graphopt targets` and `graphopt tune`.
#include <algorithm>
#include <iostream>

#include "api/job.h"
#include "backends/folder.h"
#include "backends/tuning/fitted_table.h"
#include "tools/cli/commands.h"
#include "tools/cli/grid.h"

namespace graphopt::cli {

int Commands::Targets(const std::string& name, const OptionFlags& flags) {
  const std::string folder = SettingsFor(flags).Get<std::string>("target_folder");
  if (!name.empty()) {
    Write("-", PrintTarget(*LoadTarget(name, folder)));
    return kSuccess;
  }
  std::vector<std::string> names = BuiltInTargetNames();
  for (const auto& [own, path] : TargetFilesIn(folder)) {
    if (std::ranges::count(names, own) == 0) names.push_back(own);
  }

  constexpr std::string_view kRow = "{:<10} {:>12} {:>4} {:>6} {:>7} {:>8} {:>7} {:>8}  {}\n";
  std::string text = fmt::format(kRow, "name", "shared bytes", "FP8", "MXFP8", "gather", "scatter",
                                 "GB/s", "TFLOPS", "summary");
  const auto word = [](bool has) { return has ? "yes" : "no"; };
  for (const std::string& each : names) {
    const std::shared_ptr<const Target> target = LoadTarget(each, folder);
    text +=
        fmt::format(kRow, each, target->shared_memory_bytes, word(target->multiplies_fp8),
                    word(target->multiplies_mxfp8), word(target->gathers), word(target->scatters),
                    fmt::format("{:.4g}", target->memory_bytes_per_second / 1e9),
                    fmt::format("{:.4g}", target->flops_per_second / 1e12), target->summary);
  }
  Write("-", text);
  return kSuccess;
}

int Commands::Tune(const TuneArguments& arguments) {
  // The settings are for Inductor, which gets the matmuls that the `graphopt` backend leaves.
  const Settings settings = SettingsFor(arguments.flags, {{"assume_fusion", "true"}});
  if (settings.tuning_table() == nullptr) Fail("tune needs a table; name one with --table");
  WillWrite(arguments.output, "the fitted table");
  WillWrite(arguments.lookup_table, "Inductor's lookup table");
  Progress progress(logs_.is_quiet());
  progress.Show("reading");
  Module module = Read(arguments.input);
  const TuningLog log;
  const Job job = RunJob(module, catalog_, settings, {&logs_, &progress});
  progress.End();
  const Target& target = *job.pipeline.target;
  if (target.shared_memory_bytes == 0)
    Fail("target {} has no shared memory to fit tiles to; name a GPU with --target", target.name);

  const FittedTable fitted = FitTable(*settings.tuning_table(), module, target);
  std::cerr << log.Record(fitted.contests);
  if (settings.tuning_table()->matmuls.empty())
    std::cerr << "warning: the table has no 'matmuls' to fit\n";
  for (const auto& [name, symbol] : SymbolsOf(module.graph)) {
    if (symbol.example) continue;
    std::cerr << fmt::format(
        "warning: the size '{}' has no example, so the entries are for a guess; give it one in the "
        "graph's symbols\n",
        name);
  }
  if (!arguments.lookup_table.empty()) Write(arguments.lookup_table, fitted.lookup_table);
  Write(arguments.output, PrintTable(fitted.table));
  return kSuccess;
}

}  // namespace graphopt::cli
