#include "tools/cli/commands.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <iostream>
#include <map>

#include "analysis/coverage.h"
#include "api/artifacts.h"
#include "api/folding.h"
#include "explain/explain.h"
#include "explain/picture.h"
#include "explain/record_files.h"
#include "explain/report.h"
#include "formats/files.h"
#include "formats/json.h"
#include "formats/safetensors.h"
#include "formats/text.h"
#include "tools/cli/graphviz.h"
#include "tools/cli/tensor_files.h"

namespace graphopt::cli {
namespace {

class GraphPrinter final : public PassObserver {
 public:
  void AfterPass(const PassRun& run) override {
    if (run.changed) spdlog::info("# after {}\n{}", run.name, run.Print());
  }
};

// The one folder that is not inside another.
std::filesystem::path OutermostFolder(const std::string& root) {
  std::vector<std::string> outermost;
  for (const std::filesystem::path& folder : FindFolders(root)) {
    if (outermost.empty() || !folder.string().starts_with(outermost.back() + "/"))
      outermost.push_back(folder.string());
  }
  if (outermost.size() > 1)
    Fail("{} holds several graphs; name one of {}", root, fmt::join(outermost, ", "));
  return outermost.front();
}

std::string DescribeOption(const std::string& prefix, const Option& option) {
  const std::string choices =
      option.choices.empty() ? "" : fmt::format(" ({})", fmt::join(option.choices, ", "));
  return fmt::format("    {}{}={}\n        {}{}\n", prefix, option.name, ToString(option.fallback),
                     option.help, choices);
}

Catalog LoadPlugins(const std::vector<std::string>& libraries) {
  Catalog catalog = BuiltInCatalog();
  for (const std::string& library : libraries) catalog = WithLibrary(catalog, library);
  return catalog;
}

// The old weights are lost, so the old graph must go with them.
void CheckWeightsOutput(const OptArguments& arguments) {
  if (arguments.weights_output == "-") Fail("--weights-out needs a file");
  if (!IsSameFile(arguments.weights_output, arguments.tensors.weights) ||
      IsSameFile(arguments.output, arguments.input))
    return;
  Fail("writing the new weights would overwrite {}, which {} still needs; name another file",
       arguments.tensors.weights, arguments.input);
}

void WriteToStandardOutput(std::string_view text) {
  if (std::cout << text << std::flush) return;
  const std::error_code cause(errno, std::generic_category());
  if (cause == std::errc::broken_pipe) {  // As after `| head`, where filters end without a word.
    std::signal(SIGPIPE, SIG_DFL);
    std::raise(SIGPIPE);
  }
  Fail("cannot write to standard output: {}", cause.message());
}

}  // namespace

Commands::Commands(const std::vector<std::string>& plugins)
    : catalog_(LoadPlugins(plugins)), logs_(catalog_.registry) {}

Settings Commands::SettingsFor(const OptionFlags& flags, const Assignments& defaults) const {
  Configuration configuration(catalog_.registry);
  for (const auto& [key, value] : defaults) configuration.Set(key, value);
  configuration.ReadEnvironment();
  for (const std::string& path : flags.configs) configuration.Set("config", path);
  for (const std::string& each : flags.assignments) configuration.Assign(each, "--set");
  if (!flags.rules.empty()) configuration.Set("rules", JoinList(flags.rules), "--rules");
  if (flags.passes) configuration.Set("passes", *flags.passes, "--passes");
  if (flags.target) configuration.Set("target", *flags.target, "--target");
  if (flags.table) configuration.Set("tuning_table", *flags.table, "--table");
  if (flags.until) configuration.Set("until", *flags.until, "--until");
  if (flags.legalize) configuration.Set("legalize", *flags.legalize, "--legalize");
  if (flags.training) configuration.Set("training", "true", "--training");
  return std::move(configuration).Finish();
}

Module Commands::Read(const std::string& path) {
  logs_["io"].info("reading {}", path);
  if (path != "-") return LoadModule(path, *catalog_.ops);
  const std::string text = ReadStandardInput();
  return At([] { return "standard input"; }, [&] { return ParseModule(text, *catalog_.ops); });
}

void Commands::WillWrite(const std::string& path, std::string_view role) {
  if (!path.empty() && path != "-") FileGuard::WillWrite(path, role);
}

void Commands::Write(const std::string& path, const ByteSource& contents) {
  logs_["io"].info("writing {}", path);
  path == "-" ? contents(WriteToStandardOutput) : ReplaceStreamedFiles({{path, contents}});
}

std::pair<int, std::string> Commands::Judge(const Module& expected, const Module& actual,
                                            Numerics numerics, uint64_t seed,
                                            const GivenData& given, bool allows_unchecked,
                                            Progress& progress) {
  progress.Show("checking");
  logs_["check"].info("evaluating {} and {} calls with seed {}", expected.CountCalls(),
                      actual.CountCalls(), seed);
  const Comparison comparison =
      CompareAsPrograms(catalog_, expected, actual, numerics, seed, given);
  progress.End();
  for (const std::string& reason : comparison.unchecked)
    spdlog::warn("warning: unchecked: {}", reason);
  const std::string_view name = kNumericsNames[static_cast<size_t>(numerics)];
  if (!comparison.differences.empty()) {
    return {kDifferent, fmt::format("check: the graphs differ ({})\n  {}\n", name,
                                    fmt::join(comparison.differences, "\n  "))};
  }
  if (comparison.unchecked.empty()) {
    return {kSuccess, fmt::format("check: passed, {} compared ({})\n", comparison.compared, name)};
  }
  return {
      allows_unchecked ? kSuccess : kDifferent,
      fmt::format("check: incomplete, {} compared and {} unchecked ({})\n{}", comparison.compared,
                  comparison.unchecked.size(), name, allows_unchecked ? "" : kUncheckedHint)};
}

int Commands::Opt(const OptArguments& arguments) {
  const bool folds = !arguments.weights_output.empty();
  Settings settings = SettingsFor(arguments.flags, folds ? FoldingDefaults() : Assignments());
  if (arguments.print_config) {
    const Module module = arguments.input.empty() ? Module() : Read(arguments.input);
    Write("-", settings.Print(*settings.TargetFor(module)));
    return kSuccess;
  }
  if (arguments.input.empty()) Fail("IN is required: a graph, or - for standard input");
  WillWrite(arguments.output, kGraphFile);
  if (folds) CheckWeightsOutput(arguments);
  WillWrite(arguments.weights_output, kWeightsFile);
  WillWrite(arguments.statistics, "the statistics");
  CheckForArtifacts(settings, !arguments.artifacts.empty());
  if (!arguments.artifacts.empty()) settings.Set("apply_rules.max_explained", "1000000");
  Progress progress(logs_.is_quiet() && !arguments.print_after_each && !arguments.remarks);
  progress.Show("reading");
  // Never freed: taking a large graph apart would add a tenth to the process's time.
  static Module& module = *new Module(Read(arguments.input));
  GivenData given = ReadTensorFiles(module, arguments.tensors);
  std::optional<Folding> folding;
  if (folds) folding.emplace(catalog_, given.weights);
  const bool keeps_input = arguments.check || !arguments.artifacts.empty();
  const Module input = keeps_input ? module : Module();
  GraphPrinter printer;
  PassObservers observers = {&logs_, &progress};
  if (arguments.print_after_each) observers.push_back(&printer);
  const bool needs_rewrites = arguments.remarks || !arguments.artifacts.empty();
  const Job job = folds ? folding->Run(module, settings, observers)
                        : RunJob(module, catalog_, settings, observers, {},
                                 needs_rewrites ? KeptRemarks::kAll : KeptRemarks::kRefusals);
  if (arguments.remarks) {
    for (const Remark& remark : job.pipeline.remarks)
      spdlog::info("{}", DescribeRemark(module, remark));
  }

  // The output goes last, so that any failure leaves an earlier one in place.
  progress.Show("writing");
  if (!arguments.artifacts.empty()) {
    Artifacts artifacts;
    artifacts.Add(input, module, job);
    logs_["io"].info("writing artifacts to {}", arguments.artifacts);
    SaveFolder(arguments.artifacts, artifacts.Write());
  }
  if (folds && arguments.check) given.weights = folding->BindAll(module);
  const auto [status, verdict] = arguments.check
                                     ? Judge(input, module, module.numerics, /*seed=*/0, given,
                                             arguments.allows_unchecked, progress)
                                     : std::pair(kSuccess, std::string());
  progress.End();
  if (!arguments.statistics.empty()) Write(arguments.statistics, WriteStatistics(job));
  if (status == kSuccess && folds) {
    ReplaceStreamedFiles(
        {{arguments.weights_output, WriteSafetensors(folding->FileFor(module))},
         {arguments.output == "-" ? "/dev/stdout" : arguments.output, StreamJson(module)}});
  } else if (status == kSuccess) {
    Write(arguments.output, StreamJson(module));
  }
  std::cerr << Summarize(job) << verdict;
  return status;
}

int Commands::Check(const CheckArguments& arguments) {
  Progress progress(logs_.is_quiet());
  progress.Show("reading");
  const Module expected = Read(arguments.expected), actual = Read(arguments.actual);
  // A graph that someone rewrote by hand does not say what they did to it.
  const Numerics numerics =
      arguments.numerics
          ? Numerics(ParseChoice("numerics class", *arguments.numerics, kNumericsNames))
          : std::max({Numerics::kReassociating, expected.numerics, actual.numerics});
  GivenData given = ReadTensorFiles(expected, arguments.tensors);
  const TensorFlags own{arguments.actual_weights, "", arguments.tensors.allows_extra};
  for (const auto& [name, weight] : ReadTensorFiles(actual, own).weights) {
    if (HaveEqualContents(given.weights.emplace(name, weight).first->second, weight)) continue;
    Write("-", fmt::format("check: the graphs differ\n  the weight '{}' has other values\n", name));
    return kDifferent;
  }
  const auto [status, verdict] = Judge(expected, actual, numerics, arguments.seed, given,
                                       arguments.allows_unchecked, progress);
  Write("-", verdict);
  return status;
}

int Commands::Verify(const std::string& input, bool is_strict) {
  const Module module = Read(input);
  Typer typer(*catalog_.ops, *module.pool);
  const TypeAudit audit = AuditTypes(module, typer);
  const std::vector<std::string> unevaluable = ListUnevaluable(module, typer);
  std::string report =
      fmt::format("valid: {} calls, {} with inferred types, {} that can be evaluated",
                  audit.inferred + audit.not_inferred.size(), audit.inferred,
                  audit.inferred - unevaluable.size());
  const auto list = [&](std::string_view heading, const std::vector<std::string>& targets) {
    std::map<std::string_view, size_t> counts;
    for (const std::string& target : targets) ++counts[target];
    for (const auto& [target, count] : counts)
      report += fmt::format("\n  {}: {} x {}", heading, count, target);
  };
  list("not inferred", audit.not_inferred);
  list("cannot be evaluated", unevaluable);
  for (const std::string& each : audit.disagreements)
    report += fmt::format("\n  differs: {}", each);
  Write("-", report + "\n");
  return is_strict && !audit.disagreements.empty() ? kDifferent : kSuccess;
}

int Commands::Print(const PrintArguments& arguments) {
  WillWrite(arguments.output, arguments.as_dot ? "the picture" : kGraphFile);
  const Module module = Read(arguments.input);
  // Over its input it drops the history only if it is told to.
  const bool is_in_place =
      arguments.output != "-" &&
      IsSameFile(arguments.output, arguments.input == "-" ? "/dev/stdin" : arguments.input);
  const bool keeps_history =
      arguments.history == 0 ? arguments.as_json || is_in_place : arguments.history > 0;
  const History history = keeps_history ? History::kKeep : History::kOmit;
  if (arguments.as_dot) {
    Write(arguments.output, DrawDataflow(ListNodes(module)).dot);
  } else if (arguments.as_json) {
    Write(arguments.output, StreamJson(module, history));
  } else {
    Write(arguments.output, PrintText(module, history));
  }
  return kSuccess;
}

int Commands::Explain(const std::string& folder, const std::string& what) {
  Write("-", graphopt::Explain(folder, what, catalog_.registry));
  return kSuccess;
}

int Commands::Report(const std::string& root, const std::string& output) {
  WillWrite(output, "the report");
  const std::filesystem::path folder = OutermostFolder(root);
  for (const std::filesystem::path& each : FindFolders(folder)) {
    for (const std::filesystem::path& file : ListFolder(each))
      FileGuard::Reads(file, kArtifactFile);
  }
  Progress progress(logs_.is_quiet());
  progress.Show("writing the report");
  bool lacks_picture = false;
  const std::string page = WriteReport(LoadRecord(folder), catalog_.registry, folder.string(),
                                       [&](const std::string& dot) {
                                         std::optional<std::string> svg = LayOut(dot);
                                         lacks_picture |= !svg;
                                         return svg;
                                       });
  progress.End();
  Write(output, page);
  if (lacks_picture)
    spdlog::warn(
        "warning: the report has no dataflow pictures; they need Graphviz's `dot` on the PATH");
  return kSuccess;
}

int Commands::ListPasses() {
  std::string text = "Passes, with their options and defaults:\n";
  for (const Pass& pass : catalog_.registry.passes) {
    std::vector<std::string_view> traits;
    for (const Stage stage : pass.stages) traits.push_back(kStageNames[static_cast<size_t>(stage)]);
    traits.push_back(kNumericsNames[static_cast<size_t>(pass.numerics)]);
    if (pass.is_opt_in) traits.emplace_back("off by default");
    if (!pass.plugin.empty()) traits.emplace_back(pass.plugin);
    text += fmt::format("  {:<28} {} [{}]\n", pass.name, pass.summary, fmt::join(traits, ", "));
    for (const Option& option : pass.options) text += DescribeOption(pass.name + ".", option);
  }
  text += "\nPipelines:\n";
  for (const Pipeline& pipeline : catalog_.registry.pipelines) {
    text += fmt::format("  {:<28} {}\n    {}\n", pipeline.name, pipeline.summary,
                        fmt::join(pipeline.steps, ","));
  }
  for (const Catalog::Plugin& plugin : catalog_.plugins) {
    if (!plugin.schemas.empty()) text += fmt::format("\nOps of {}:\n", plugin.description);
    for (const std::string& schema : plugin.schemas) text += fmt::format("  {}\n", schema);
  }
  text += "\nGlobal options:\n";
  for (const Option& option : GlobalOptions()) text += DescribeOption("", option);
  text += "\nReasons for declining a rewrite:\n";
  for (const Reason& reason : catalog_.registry.AllReasons())
    text += fmt::format("  {:<28} {}\n", reason.code, reason.meaning);
  text += "\nTargets:\n";
  for (const std::string& name : BuiltInTargetNames())
    text += fmt::format("  {:<28} {}\n", name, LoadTarget(name)->summary);
  Write("-", text);
  return kSuccess;
}

}  // namespace graphopt::cli
