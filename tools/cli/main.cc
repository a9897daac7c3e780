// The command line's grammar.
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>

#include "ir/error.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

constexpr const char* kInputHelp = "A graph, as JSON or text; - is standard input";
constexpr const char* kFolderHelp = "A folder of artifacts";
constexpr const char* kOutputHelp = "Where to write it (default: standard output)";

CLI::App* AddOpt(CLI::App& app, OptArguments& arguments) {
  CLI::App* opt = app.add_subcommand("opt", "Optimize a graph");
  opt->add_option("IN", arguments.input, kInputHelp)->required();
  opt->add_option("-o,--output", arguments.output, kOutputHelp)->type_name("OUT");
  opt->add_option("--passes", arguments.passes,
                  "Passes and pipelines to run in place of the default")
      ->type_name("A,B");
  opt->add_option("--set", arguments.assignments, "Set an option; `graphopt passes` lists them")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  opt->add_option("--target", arguments.target, "cpu or sm_90 (default: by the inputs' device)")
      ->type_name("NAME");
  opt->add_option("--until", arguments.until, "pre_grad or post_grad (default)")
      ->type_name("STAGE");
  opt->add_flag("--training", arguments.training,
                "Differentiate the graph, and write a forward/backward pair");
  opt->add_flag("--check", arguments.check,
                "Evaluate both graphs, and write nothing if they differ");
  opt->add_option("--artifacts", arguments.artifacts, "Write what `explain` and `report` read here")
      ->type_name("DIR");
  opt->add_option("--stats", arguments.statistics, "Write counts and timings as JSON")
      ->type_name("FILE");
  opt->add_flag("--remarks", arguments.remarks, "Log each rewrite that was applied or declined");
  opt->add_flag("--print-after-each", arguments.print_after_each,
                "Log the graph after each pass that changed it");
  opt->footer(
      "Examples:\n"
      "  graphopt opt model.json -o out.json --artifacts art/\n"
      "  graphopt opt model.json --passes batch_linear --set profit=always --check\n"
      "  graphopt opt model.json -o out.json --training --set "
      "activation_quantization.size_in_mb=0.1");
  return opt;
}

CLI::App* AddCheck(CLI::App& app, CheckArguments& arguments) {
  CLI::App* check =
      app.add_subcommand("check", "Run two graphs on seeded inputs, and compare them");
  check->add_option("A", arguments.expected, "The reference")->required();
  check->add_option("B", arguments.actual, "The graph that should equal it")->required();
  check
      ->add_option("--numerics", arguments.numerics,
                   "bit_exact, reassociating, resampling or lossy (default: what the files state, "
                   "and at least reassociating)")
      ->type_name("CLASS");
  check->add_option("--seed", arguments.seed, "For the inputs (default: 0)");
  return check;
}

CLI::App* AddPrint(CLI::App& app, PrintArguments& arguments) {
  CLI::App* print = app.add_subcommand("print", "Show a graph in the text form, with every type");
  print->add_option("IN", arguments.input, kInputHelp)->required();
  print->add_option("-o,--output", arguments.output, kOutputHelp)->type_name("OUT");
  CLI::Option* json = print->add_flag("--json", arguments.as_json, "Write JSON instead");
  print
      ->add_flag("--dot", arguments.as_dot, "Write the dataflow for Graphviz, with siblings folded")
      ->excludes(json);
  print->add_flag("--history,!--no-history", arguments.history,
                  "Include which rules made each node (default: in JSON alone)");
  return print;
}

int Run(int argc, char** argv) {
  CLI::App app("graphopt optimizes FX graphs without changing what they compute.", "graphopt");
  app.set_version_flag("--version", "graphopt " GRAPHOPT_VERSION);
  app.require_subcommand(0, 1);
  app.footer(
      "Exit status: 0 success, 1 a check found a difference, 2 bad input or usage, 3 a fault of "
      "ours.");

  OptArguments opt_arguments;
  const CLI::App* opt = AddOpt(app, opt_arguments);

  std::string input, output = "-";
  bool is_strict = false;
  CLI::App* verify =
      app.add_subcommand("verify", "Check that a graph is well formed, and infer its types");
  verify->add_option("IN", input, kInputHelp)->required();
  verify->add_flag("--strict", is_strict,
                   "Exit with 1 if a recorded type or stride differs from the inferred one");

  PrintArguments print_arguments;
  const CLI::App* print = AddPrint(app, print_arguments);

  std::string what;
  CLI::App* explain =
      app.add_subcommand("explain", "Say what became of a node or a line, or why nothing did");
  explain->add_option("DIR", input, kFolderHelp)->required();
  explain
      ->add_option("WHAT", what, "A node, a slice such as baddbmm[3], a file:line or a module path")
      ->required();

  CLI::App* report =
      app.add_subcommand("report", "Write one offline HTML page about an optimization");
  report->add_option("DIR", input, kFolderHelp)->required();
  report->add_option("-o,--output", output, kOutputHelp)->type_name("FILE");

  CheckArguments check_arguments;
  const CLI::App* check = AddCheck(app, check_arguments);
  const CLI::App* passes =
      app.add_subcommand("passes", "List the passes, pipelines, options and targets");

  std::vector<std::string> plugins;
  for (CLI::App* command : app.get_subcommands({})) {
    command->add_option("--plugin", plugins, "Load a library of passes and ops; may be repeated")
        ->type_name("LIB")
        ->allow_extra_args(false);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadInput;
  }
  Commands commands(plugins);
  if (*opt) return commands.Opt(opt_arguments);
  if (*verify) return commands.Verify(input, is_strict);
  if (*print) return commands.Print(print_arguments);
  if (*explain) return commands.Explain(input, what);
  if (*report) return commands.Report(input, output);
  if (*check) return commands.Check(check_arguments);
  if (*passes) return commands.ListPasses();
  std::cerr << app.help();
  return kBadInput;
}

}  // namespace
}  // namespace graphopt::cli

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  spdlog::set_default_logger(spdlog::stderr_logger_st("graphopt"));
  spdlog::set_pattern("%v");
  try {
    return graphopt::cli::Run(argc, argv);
  } catch (const graphopt::Error& error) {
    spdlog::error("error: {}", error.what());
    return graphopt::cli::kBadInput;
  } catch (const graphopt::PluginFault& fault) {
    spdlog::error("error: {}", fault.what());
    return graphopt::cli::kBadInput;
  } catch (const std::exception& error) {
    spdlog::critical("internal error: {}", error.what());
    return graphopt::cli::kInternalError;
  }
}
