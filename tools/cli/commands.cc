#include "tools/cli/commands.h"

#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <iostream>
#include <map>
#include <sstream>

#include "api/job.h"
#include "io/files.h"
#include "io/json.h"
#include "io/text.h"
#include "provenance/provenance.h"

namespace graphopt::cli {
namespace {

Module Read(const std::string& path) {
  if (path != "-") return LoadModule(path, OpTable::BuiltIn());
  std::ostringstream text;
  text << std::cin.rdbuf();
  return At([] { return "standard input"; },
            [&] { return ParseModule(text.view(), OpTable::BuiltIn()); });
}

void Write(const std::string& path, std::string_view contents) {
  if (path != "-") return ReplaceFile(path, contents);
  if (!(std::cout << contents << std::flush)) Fail("cannot write to standard output");
}

Settings ConfigureFrom(const OptArguments& arguments) {
  Assignments assignments;
  for (const std::string& each : arguments.assignments) {
    const size_t equals = each.find('=');
    if (equals == std::string::npos) Fail("--set takes KEY=VALUE, not '{}'", each);
    assignments.emplace_back(each.substr(0, equals), each.substr(equals + 1));
  }
  for (const auto& [key, value] : {std::pair("passes", arguments.passes),
                                   {"target", arguments.target},
                                   {"until", arguments.until}}) {
    if (value) assignments.emplace_back(key, *value);
  }
  if (arguments.training) assignments.emplace_back("training", "true");
  return Configure(BuiltInPasses(), assignments);
}

// The file names are the ones that Inductor logs under, and tlparse looks for.
void WriteArtifacts(const std::filesystem::path& folder, const Module& input, const Module& output,
                    const Job& job) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) Fail("cannot create {}: {}", folder.string(), error.message());
  ReplaceFile(folder / "before_pre_grad_graph.txt", PrintText(input));
  ReplaceFile(folder / "inductor_post_grad_graph.txt", PrintText(output));
  ReplaceFile(folder / "inductor_provenance_tracking_node_mappings.json",
              WriteNodeMappings(output));
  ReplaceFile(folder / "remarks.jsonl", WriteRemarks(job, output));
}

void LogRemarks(const Job& job, const Module& module) {
  for (const Remark& remark : job.pipeline.remarks) {
    spdlog::info("{}: {} {} [{}]{}{}", DescribeNode(module, module.InInput(remark.node)),
                 remark.pass->name, remark.applied ? "applied" : "declined", remark.code,
                 remark.message.empty() ? "" : ": ", remark.message);
  }
}

// Returns the exit status and the verdict.
std::pair<int, std::string> Judge(const Module& expected, const Module& actual, Numerics numerics,
                                  uint64_t seed) {
  const Comparison comparison = CompareAsPrograms(expected, actual, numerics, seed);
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
  return {kSuccess, fmt::format("check: incomplete, {} compared and {} unchecked ({})\n",
                                comparison.compared, comparison.unchecked.size(), name)};
}

std::string DescribeOption(const std::string& prefix, const Option& option) {
  const std::string choices =
      option.choices.empty() ? "" : fmt::format(" ({})", fmt::join(option.choices, ", "));
  return fmt::format("    {}{}={}\n        {}{}\n", prefix, option.name, ToString(option.fallback),
                     option.help, choices);
}

}  // namespace

int Opt(const OptArguments& arguments) {
  const Settings settings = ConfigureFrom(arguments);
  // Never freed: taking a large graph apart would add a tenth to the process's time.
  static Module& module = *new Module(Read(arguments.input));
  const bool keeps_input = arguments.check || !arguments.artifacts.empty();
  const Module input = keeps_input ? module : Module();
  PassObserver observer;
  if (arguments.print_after_each) {
    observer = [](std::string_view pass, const Module& now) {
      spdlog::info("# after {}\n{}", pass, PrintText(now));
    };
  }
  const Job job = RunJob(module, settings, observer);
  if (arguments.remarks) LogRemarks(job, module);

  // The output goes last, so that any failure leaves an earlier one in place.
  if (!arguments.artifacts.empty()) WriteArtifacts(arguments.artifacts, input, module, job);
  if (!arguments.statistics.empty()) Write(arguments.statistics, WriteStatistics(job));
  const auto [status, verdict] = arguments.check ? Judge(input, module, module.numerics, /*seed=*/0)
                                                 : std::pair(kSuccess, std::string());
  if (status == kSuccess) Write(arguments.output, WriteJson(module));
  std::cerr << Summarize(job) << verdict;
  return status;
}

int Check(const CheckArguments& arguments) {
  const Module expected = Read(arguments.expected), actual = Read(arguments.actual);
  // A graph that someone rewrote by hand does not say what they did to it.
  const Numerics numerics =
      arguments.numerics
          ? Numerics(ParseChoice("numerics class", *arguments.numerics, kNumericsNames))
          : std::max({Numerics::kReassociating, expected.numerics, actual.numerics});
  const auto [status, verdict] = Judge(expected, actual, numerics, arguments.seed);
  Write("-", verdict);
  return status;
}

int Verify(const std::string& input, bool is_strict) {
  const Module module = Read(input);
  Typer typer(OpTable::BuiltIn(), *module.pool);
  const TypeAudit audit = AuditTypes(module, typer);
  std::string report = fmt::format("valid: {} calls, {} with inferred types",
                                   audit.inferred + audit.not_inferred.size(), audit.inferred);
  std::map<std::string_view, size_t> counts;
  for (const std::string& target : audit.not_inferred) ++counts[target];
  for (const auto& [target, count] : counts)
    report += fmt::format("\n  not inferred: {} x {}", count, target);
  for (const std::string& each : audit.disagreements)
    report += fmt::format("\n  differs: {}", each);
  Write("-", report + "\n");
  return is_strict && !audit.disagreements.empty() ? kDifferent : kSuccess;
}

int Print(const std::string& input, const std::string& output, bool as_json) {
  const Module module = Read(input);
  Write(output, as_json ? WriteJson(module) : PrintText(module));
  return kSuccess;
}

int ListPasses() {
  std::string text = "Passes, with their options and defaults:\n";
  for (const Pass& pass : BuiltInPasses().passes) {
    std::vector<std::string_view> traits;
    for (const Stage stage : pass.stages) traits.push_back(kStageNames[static_cast<size_t>(stage)]);
    traits.push_back(kNumericsNames[static_cast<size_t>(pass.numerics)]);
    if (pass.is_opt_in) traits.emplace_back("off by default");
    text += fmt::format("  {:<28} {} [{}]\n", pass.name, pass.summary, fmt::join(traits, ", "));
    for (const Option& option : pass.options) text += DescribeOption(pass.name + ".", option);
  }
  text += "\nPipelines:\n";
  for (const Pipeline& pipeline : BuiltInPasses().pipelines) {
    text += fmt::format("  {:<28} {}\n    {}\n", pipeline.name, pipeline.summary,
                        fmt::join(pipeline.steps, ","));
  }
  text += "\nGlobal options:\n";
  for (const Option& option : GlobalOptions()) text += DescribeOption("", option);
  text += "\nTargets:\n";
  for (const Target& target : BuiltInTargets())
    text += fmt::format("  {:<28} {}\n", target.name, target.summary);
  Write("-", text);
  return kSuccess;
}

}  // namespace graphopt::cli
