// The command line's grammar.
#include <malloc.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "ir/error.h"
#include "tools/cli/commands.h"

namespace graphopt::cli {
namespace {

constexpr const char* kInputHelp = "A graph, as JSON or text; - is standard input";
constexpr const char* kFolderHelp = "A folder of artifacts";
constexpr const char* kOutputHelp = "Where to write it (default: standard output)";

CLI::Option* AddRepeated(CLI::App& command, const std::string& flag, const std::string& type,
                         std::vector<std::string>& values, const std::string& help) {
  return command.add_option(flag, values, help)->type_name(type)->allow_extra_args(false);
}

void AddSettings(CLI::App& command, OptionFlags& flags) {
  AddRepeated(command, "--set", "KEY=VALUE", flags.assignments,
              "Set an option; `graphopt passes` lists them");
}

void AddConfigs(CLI::App& command, OptionFlags& flags) {
  AddRepeated(command, "--config", "FILE", flags.configs,
              "Read options from YAML; may be repeated");
  AddSettings(command, flags);
}

void AddPipeline(CLI::App& command, OptionFlags& flags) {
  command
      .add_option("--passes", flags.passes, "Passes and pipelines to run in place of the default")
      ->type_name("A,B");
  AddRepeated(command, "--rules", "FILE", flags.rules, "Apply your own rules; may be repeated");
  command.add_option("--until", flags.until, "pre_grad or post_grad (default)")->type_name("STAGE");
  command.add_flag("--training", flags.training,
                   "Differentiate the graph into a forward/backward pair");
  command
      .add_option("--legalize", flags.legalize,
                  "Leave only Core ATen's ops, or those that a file lists")
      ->type_name("core_aten|FILE");
}

void AddOptionFlags(CLI::App& command, OptionFlags& flags) {
  AddConfigs(command, flags);
  AddPipeline(command, flags);
  command
      .add_option("--target", flags.target,
                  "One of `graphopt targets`, or a file (default: by the inputs' device)")
      ->type_name("NAME|FILE");
  command.add_option("--table", flags.table, "A tuning table")->type_name("FILE");
}

CLI::Option* AddAllowUnchecked(CLI::App& command, bool& allows_unchecked) {
  return command.add_flag("--allow-unchecked", allows_unchecked,
                          "Accept a check that could not compare everything");
}

// Returns the option for the weights.
CLI::Option* AddTensorFlags(CLI::App& command, TensorFlags& flags) {
  CLI::Option* weights =
      command.add_option("--weights", flags.weights, "Safetensors, by their state_dict names")
          ->type_name("FILE");
  command
      .add_flag("--allow-extra-weights", flags.allows_extra,
                "Skip the tensors that the graph does not know")
      ->needs(weights);
  command.add_option("--inputs", flags.inputs, "Safetensors, by their placeholders' names")
      ->type_name("FILE");
  return weights;
}

CLI::App* AddRun(CLI::App& app, RunArguments& arguments) {
  CLI::App* run = app.add_subcommand("run", "Run a graph or a training pair, without PyTorch");
  run->add_option("IN", arguments.input, kInputHelp)->required();
  run->add_option("-o,--output", arguments.output,
                  "Where to write the results and gradients, as safetensors")
      ->type_name("OUT");
  AddTensorFlags(*run, arguments.tensors);
  run->add_option("--written", arguments.written,
                  "Write the weights and inputs that the graph updates")
      ->type_name("FILE");
  run->add_option("--seed", arguments.seed, "For dropout and other random ops (default: 0)");
  run->add_option("--threads", arguments.threads, "For regions (default: 1)")
      ->check(CLI::Range(1, 1024));
  AddConfigs(*run, arguments.flags);
  run->footer(
      "Example:\n  graphopt run model.json --weights model.safetensors --inputs inputs.safetensors "
      "-o results.safetensors");
  return run;
}

CLI::App* AddOpt(CLI::App& app, OptArguments& arguments) {
  CLI::App* opt = app.add_subcommand("opt", "Optimize a graph");
  opt->add_option("IN", arguments.input, kInputHelp);
  opt->add_option("-o,--output", arguments.output, kOutputHelp)->type_name("OUT");
  AddOptionFlags(*opt, arguments.flags);
  CLI::Option* weights = AddTensorFlags(*opt, arguments.tensors);
  opt->add_option("--weights-out", arguments.weights_output,
                  "Fold constants, and write the new graph's weights here")
      ->type_name("FILE")
      ->needs(weights);
  opt->add_flag("--print-config", arguments.print_config,
                "Print the options in force and where each was set, and stop; needs no IN");
  CLI::Option* check = opt->add_flag("--check", arguments.check,
                                     "Evaluate both graphs, and write nothing unless they agree");
  AddAllowUnchecked(*opt, arguments.allows_unchecked)->needs(check);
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
      "  graphopt opt model.json -o out.json --weights model.safetensors --weights-out "
      "out.safetensors\n"
      "  graphopt opt model.json --passes batch_linear --set profit=always --check\n"
      "  graphopt opt model.json -o out.json --training --set "
      "activation_quantization.size_in_mb=0.1");
  return opt;
}

CLI::App* AddTune(CLI::App& app, TuneArguments& arguments) {
  CLI::App* tune =
      app.add_subcommand("tune", "Fit a table's matmul settings to a graph and a target");
  tune->add_option("GRAPH", arguments.input, kInputHelp)->required();
  tune->add_option("-o,--output", arguments.output,
                   "Where to write the fitted table (default: standard output)")
      ->type_name("OUT");
  tune->add_option("--inductor", arguments.lookup_table, "Write Inductor's lookup table as JSON")
      ->type_name("FILE");
  AddOptionFlags(*tune, arguments.flags);
  tune->footer(
      "Example:\n  graphopt tune model.json --table h100.yaml --target sm_121 -o gb10.yaml");
  return tune;
}

CLI::App* AddDiff(CLI::App& app, DiffArguments& arguments) {
  CLI::App* diff = app.add_subcommand(
      "diff", "List the decisions that differ between two targets or configurations");
  diff->add_option("GRAPH", arguments.inputs, kInputHelp)->required();
  const std::string sides = "; once for both sides, or twice for one each";
  AddRepeated(*diff, "--target", "NAME|FILE", arguments.targets, "A target" + sides);
  AddRepeated(*diff, "--config", "FILE", arguments.configs, "Options in YAML" + sides);
  AddRepeated(*diff, "--table", "FILE", arguments.tables, "A tuning table" + sides);
  AddRepeated(*diff, "--grid", "SYMBOL=A,B", arguments.grid,
              "Sizes for a symbol; with several symbols, every combination is run");
  AddSettings(*diff, arguments.flags);
  AddPipeline(*diff, arguments.flags);
  diff->add_flag("--json", arguments.as_json, "Write JSON, with each node's name");
  diff->footer(
      "Examples:\n"
      "  graphopt diff model.json --target sm_90 --target sm_121 --grid n=32,512,4096\n"
      "  graphopt diff model.json --config old.yaml --config new.yaml");
  return diff;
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
  CLI::Option* weights = AddTensorFlags(*check, arguments.tensors);
  check->add_option("--weights-b", arguments.actual_weights, "B's weights, if they were folded")
      ->type_name("FILE")
      ->needs(weights);
  AddAllowUnchecked(*check, arguments.allows_unchecked);
  return check;
}

CLI::App* AddCulpritSearch(CLI::App& app, const std::string& name, const std::string& summary,
                           CulpritArguments& arguments) {
  CLI::App* search = app.add_subcommand(name, summary);
  search->add_option("IN", arguments.input, kInputHelp)->required();
  search->add_option("COMMAND", arguments.command,
                     "After --, your own check. It gets the graph's file and the optimized one's, "
                     "and exits with 0 if all is well (default: the evaluator)");
  AddOptionFlags(*search, arguments.flags);
  search->add_option("--seed", arguments.seed, "For the evaluator's inputs (default: 0)");
  search->footer(
      fmt::format("Examples:\n  graphopt {0} model.json --plugin libacme.so\n"
                  "  graphopt {0} model.json -- python compare.py",
                  name));
  return search;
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
      "Exit status: 0 success, 1 a difference or an incomplete check, 2 bad input or usage, "
      "3 an internal error.");

  OptArguments opt_arguments;
  const CLI::App* opt = AddOpt(app, opt_arguments);
  RunArguments run_arguments;
  const CLI::App* run = AddRun(app, run_arguments);

  std::string input, output = "-";
  bool is_strict = false;
  CLI::App* verify =
      app.add_subcommand("verify", "Check that a graph is well formed, and infer its types");
  std::vector<std::string> rules;
  AddRepeated(*verify, "--rules", "FILE", rules, "Check that these rules hold, in place of a graph")
      ->excludes(verify->add_option("IN", input, kInputHelp));
  verify->add_flag("--strict", is_strict,
                   "Exit with 1 if a recorded type or stride differs from the inferred one");

  PrintArguments print_arguments;
  const CLI::App* print = AddPrint(app, print_arguments);

  std::string what;
  CLI::App* explain =
      app.add_subcommand("explain", "Say what became of a node or a line, or why nothing did");
  explain->add_option("DIR", input, kFolderHelp)->required();
  explain
      ->add_option(
          "WHAT", what,
          "A part of a module's or parameter's name, a file:line, a node, a pass or a rule")
      ->required();

  CLI::App* report =
      app.add_subcommand("report", "Write one offline HTML page about an optimization");
  report->add_option("DIR", input, kFolderHelp)->required();
  report->add_option("-o,--output", output, kOutputHelp)->type_name("FILE");

  CheckArguments check_arguments;
  const CLI::App* check = AddCheck(app, check_arguments);
  CulpritArguments culprit_arguments;
  CLI::App* bisect = AddCulpritSearch(
      app, "bisect", "Name the first rewrite after which a check fails", culprit_arguments);
  AddAllowUnchecked(*bisect, culprit_arguments.allows_unchecked);
  CLI::App* reduce = AddCulpritSearch(
      app, "reduce", "Shrink a graph for as long as a check of its optimization fails",
      culprit_arguments);
  reduce->add_option("-o,--output", culprit_arguments.output, kOutputHelp)->type_name("OUT");
  const CLI::App* passes =
      app.add_subcommand("passes", "List the passes, pipelines, options and targets");

  OptionFlags target_flags;
  CLI::App* targets = app.add_subcommand("targets", "List the targets, or print one as a file");
  targets->add_option("NAME", what, "A target's name or file");
  AddConfigs(*targets, target_flags);
  TuneArguments tune_arguments;
  const CLI::App* tune = AddTune(app, tune_arguments);
  DiffArguments diff_arguments;
  const CLI::App* diff = AddDiff(app, diff_arguments);

  std::vector<std::string> plugins;
  for (CLI::App* command : app.get_subcommands({})) {
    AddRepeated(*command, "--plugin", "LIB", plugins,
                "Load a library of passes and ops; may be repeated");
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadInput;
  }
  Commands commands(plugins);
  if (*opt) return commands.Opt(opt_arguments);
  if (*run) return commands.Run(run_arguments);
  if (!rules.empty()) return commands.VerifyRules(rules);
  if (*verify && input.empty()) Fail("IN is required: a graph, or else --rules FILE");
  if (*verify) return commands.Verify(input, is_strict);
  if (*print) return commands.Print(print_arguments);
  if (*explain) return commands.Explain(input, what);
  if (*report) return commands.Report(input, output);
  if (*check) return commands.Check(check_arguments);
  if (*bisect) return commands.Bisect(culprit_arguments);
  if (*reduce) return commands.Reduce(culprit_arguments);
  if (*passes) return commands.ListPasses();
  if (*targets) return commands.Targets(what, target_flags);
  if (*tune) return commands.Tune(tune_arguments);
  if (*diff) return commands.Diff(diff_arguments);
  std::cerr << app.help();
  return kBadInput;
}

}  // namespace
}  // namespace graphopt::cli

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
#ifdef __GLIBC__
  // Freed tables are soon made again, so handing their pages back only costs page faults.
  for (const int threshold : {M_MMAP_THRESHOLD, M_TRIM_THRESHOLD}) mallopt(threshold, 16 << 20);
#endif
  // The write fails instead, so a closed log costs no output. Children would inherit SIG_IGN.
  for (const int each : {SIGPIPE, SIGXFSZ}) std::signal(each, [](int) {});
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
  } catch (const std::bad_alloc&) {
    spdlog::error("error: out of memory");
    return graphopt::cli::kBadInput;
  } catch (const std::exception& error) {
    spdlog::critical("internal error: {}", error.what());
    return graphopt::cli::kInternalError;
  }
}
