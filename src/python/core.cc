// The extension module graphopt._core. Graphs cross as JSON text; _core.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>

#include <stdexcept>

#include "api/artifacts.h"
#include "api/boundary.h"
#include "api/edits.h"
#include "api/logs.h"
#include "formats/files.h"
#include "formats/json.h"
#include "formats/text.h"
#include "graphopt/check.h"
#include "passes/batch/batch_dropout.h"
#include "python/casts.h"
#include "python/op_schemas.h"
#include "python/regions.h"
#include "python/rules.h"
#include "python/tensors.h"
#include "python/tree_guard.h"
#include "python/tuning.h"
#include "rewrite/memory_budget.h"

namespace graphopt {
namespace {

// nanobind turns these into ValueError and RuntimeError.
void Raise(const absl::Status& status) {
  if (status.ok()) return;
  // Python takes only UTF-8, which a path need not be.
  const std::string message = Unquote(Quote(std::string(status.message())));
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(message);
  throw std::runtime_error(message);
}

template <class T>
T ValueOf(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

Program Parse(std::string_view text) { return ValueOf(Program::Parse(text)); }

template <class Work>
auto Translating(const Work& work) {
  return ValueOf(Guarded<absl::StatusOr<decltype(work())>>(work));
}

// Python takes them after the call, so that the passes need not hold its lock.
using LogRecord = std::tuple<std::string, int, std::string>;  // Component, level and message.
class LogRecords final : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  std::vector<LogRecord> records;

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    records.emplace_back(fmt::to_string(message.logger_name), message.level,
                         fmt::to_string(message.payload));
  }
  void flush_() override {}
};

Context LoadPlugins(const std::vector<std::string>& libraries) {
  Context context;
  for (const std::string& library : libraries) Raise(context.LoadPlugin(library));
  return context;
}

struct Document {
  Context context;  // The module points into it.
  std::string text;
  bool is_traced;
  Module module;
};

Document Read(const Context& context, std::string text, bool is_traced) {
  return Translating([&] {
    Module module = ReadJson(text, *ProgramAccess::Unwrap(context).ops,
                             is_traced ? Author::kTracer : Author::kAnyone);
    return Document{context, std::move(text), is_traced, std::move(module)};
  });
}

std::vector<std::string_view> UnknownCalls(const Document& document) {
  std::vector<std::string_view> names;
  const auto collect = [&](const Graph& graph) {
    for (const NodeId id : graph.nodes()) {
      const Node& node = graph[id];
      if (node.is_call() && (node.call == nullptr || node.call->op->is(Trait::kCustom)))
        names.push_back(node.label.name);
    }
  };
  collect(document.module.graph);
  if (document.module.backward) collect(document.module.backward->graph);
  return names;
}

struct Run {
  Context context;  // The rest points into it.
  Module before, after;
  Settings settings;
  Job job;
  std::vector<LogRecord> logs;
};

Run RunOn(const Document& document, const Assignments& options, int log_level) {
  return Translating([&] {
    const Catalog& catalog = ProgramAccess::Unwrap(document.context);
    Run run{document.context, document.module, document.module};
    const auto sink = std::make_shared<LogRecords>();
    Logs logs(log_level < spdlog::level::warn
                  ? LogLevels{{"", spdlog::level::level_enum(log_level)}}
                  : LogLevels(),
              sink);
    run.settings = Configure(catalog.registry, options);
    if (document.is_traced && !run.settings.Get<std::string>("legalize").empty())
      Fail("the option 'legalize' is for a Program, from graphopt.capture or graphopt.load");
    run.job = RunJob(run.after, catalog, run.settings, {&logs});
    run.logs = std::move(sink->records);
    return run;
  });
}

std::map<std::string, OptionValue> ResolveOptions(const Context& context,
                                                  const Assignments& options,
                                                  bool writes_artifacts) {
  return Translating([&] {
    const Catalog& catalog = ProgramAccess::Unwrap(context);
    const Settings settings = Configure(catalog.registry, options);
    CheckForArtifacts(settings, writes_artifacts);
    Module empty = ParseModule("graph() { return None }", *catalog.ops);
    RunJob(empty, catalog, settings);  // Only a run looks up the passes and the target.
    return settings.All();
  });
}

std::map<std::string, int> EnvironmentLogLevels(const Context& context) {
  const LogLevels levels = Translating(
      [&] { return LogLevelsFromEnvironment(ProgramAccess::Unwrap(context).registry); });
  return {levels.begin(), levels.end()};
}

std::vector<std::string_view> ConstantNodes(const Run& run) {
  const Graph& graph = run.after.graph;
  Facts facts(graph, /*is_subgraph=*/false);
  std::vector<std::string_view> names;
  for (const NodeId id : graph.nodes()) {
    if (!facts.constants()[id]) continue;
    names.push_back(graph[id].label.name);
    if (!graph[id].returns_tuple) continue;
    for (const ValueId result : graph.results(id)) names.push_back(graph.label(result).name);
  }
  return names;
}

std::string_view BudgetKind(std::string_view text) {
  using enum MemoryBudget::Kind;
  const MemoryBudget::Kind kind = Translating([&] { return MemoryBudget::Parse(text); }).kind;
  return kind == kBytes      ? "bytes"
         : kind == kFraction ? "fraction"
         : kind == kLeast    ? "least"
                             : "none";
}

// By position.
std::vector<size_t> WrittenInputs(std::string_view text) {
  const Program program = Parse(text);
  const Graph& graph = ProgramAccess::Unwrap(program).graph;
  Storage storage(graph, /*is_subgraph=*/false);
  const std::vector<NodeId> inputs = Placeholders(graph);
  std::vector<size_t> written;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (storage.IsWritten(graph.result(inputs[i]))) written.push_back(i);
  }
  return written;
}

// Null if the pass did not run.
const PassStatistics* DropoutStatistics(const Run& run) {
  for (const PassStatistics& each : run.job.pipeline.passes) {
    if (each.pass->name == kBatchDropout) return &each;
  }
  return nullptr;
}

using TraceTuple = std::tuple<std::string, std::string, std::string, std::string, size_t, size_t>;
void AddRun(Artifacts& artifacts, const Run& run, const std::vector<TraceTuple>& tuples) {
  std::vector<Trace> traces;
  traces.reserve(tuples.size());
  for (const TraceTuple& tuple : tuples) {
    traces.push_back(std::apply([](const auto&... parts) { return Trace{parts...}; }, tuple));
  }
  artifacts.Add(run.before, run.after, run.job, traces);
}

void SaveArtifacts(const Artifacts& artifacts, const std::filesystem::path& folder) {
  Raise(Guarded<absl::Status>([&] {
    SaveFolder(folder, artifacts.Write());
    return absl::OkStatus();
  }));
}

void DefineClasses(nanobind::module_& module) {
  const nanobind::call_guard<nanobind::gil_scoped_release> unlocked;
  nanobind::class_<Context>(module, "Context")
      .def(nanobind::new_(&LoadPlugins))
      .def("plugin_schemas",
           [](const Context& context) {
             std::map<std::string, std::vector<std::string>> schemas;
             for (const Catalog::Plugin& plugin : ProgramAccess::Unwrap(context).plugins)
               schemas[plugin.description] = plugin.schemas;
             return schemas;
           })
      .def("read", Read, unlocked)
      .def(
          "try_rewrite",
          [](const Context& context, std::string_view text, const Options& options) {
            return ValueOf(TryRewrite(text, options, context));
          },
          unlocked)
      .def("resolve_options", ResolveOptions, unlocked)
      .def("log_components",
           [](const Context& context) {
             return LogComponents(ProgramAccess::Unwrap(context).registry);
           })
      .def("environment_log_levels", EnvironmentLogLevels);
  nanobind::class_<Document>(module, "Document")
      .def_ro("text", &Document::text)
      .def("unknown_calls", UnknownCalls)
      .def("run", RunOn, unlocked);
  nanobind::class_<Run>(module, "Run")
      .def("graph",
           [](const Run& run, bool keeps_history) {
             return WriteJson(run.after, keeps_history ? History::kKeep : History::kOmit);
           })
      .def("edits", [](const Run& run) { return WriteEdits(run.before, run.after); })
      .def("constant_nodes", ConstantNodes)
      .def("batched_dropouts",
           [](const Run& run) {
             const PassStatistics* statistics = DropoutStatistics(run);
             return statistics != nullptr && statistics->applied > 0;
           })
      .def("size_bounds",
           [](const Run& run) {
             return DropoutStatistics(run) != nullptr ? FindSizeBounds(run.before, run.settings)
                                                      : std::map<std::string_view, int64_t>();
           })
      .def("summary", [](const Run& run) { return Summarize(run.job); })
      .def("statistics", [](const Run& run) { return WriteStatistics(run.job); })
      .def("decisions", [](const Run& run) { return SpellPolicies(run.job.pipeline.decisions); })
      .def("unmet_requests", [](const Run& run) { return run.job.pipeline.unmet_requests; })
      .def("rewrites", [](const Run& run) { return run.job.rewrites; })
      .def("reached_limit", [](const Run& run) { return run.job.reached_limit; })
      .def("logs", [](const Run& run) { return run.logs; });
  nanobind::class_<RewriteTrial>(module, "RewriteTrial")
      .def("graph", [](const RewriteTrial& trial) { return trial.result.ToJson(); })
      .def("compared", [](const RewriteTrial& trial) { return trial.verdict.compared; })
      .def("differences", [](const RewriteTrial& trial) { return trial.verdict.differences; })
      .def("flaws", [](const RewriteTrial& trial) { return trial.flaws; })
      .def("remarks", [](const RewriteTrial& trial) {
        std::vector<std::tuple<std::string, std::string, bool>> remarks;
        remarks.reserve(trial.report.remarks.size());
        for (const Report::Remark& remark : trial.report.remarks)
          remarks.emplace_back(remark.pass, remark.code, remark.applied);
        return remarks;
      });
  nanobind::class_<Artifacts>(module, "Artifacts")
      .def(nanobind::init<>())
      .def("add", AddRun)
      .def("files", &Artifacts::Write)
      .def("save", SaveArtifacts);
}

}  // namespace
}  // namespace graphopt

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own.
  using graphopt::Parse;
  nanobind::set_leak_warnings(false);  // Dynamo's caches hold our objects until the process ends.
  const nanobind::call_guard<nanobind::gil_scoped_release> unlocked;
  module.def("canonicalize", [](std::string_view text) { return Parse(text).ToJson(); }, unlocked);
  module.def(
      "to_text",
      [](std::string_view text) {
        graphopt::Program program = Parse(text);
        return PrintText(graphopt::ProgramAccess::Unwrap(program), graphopt::History::kOmit);
      },
      unlocked);
  module.def("matches_path", graphopt::MatchesPath);
  module.def("written_inputs", graphopt::WrittenInputs, unlocked);
  module.def("op_schemas", graphopt::OpSchemas);
  module.def("budget_kind", graphopt::BudgetKind);
  graphopt::DefineClasses(module);
  graphopt::DefineTuning(module);
  graphopt::DefineRules(module);
  graphopt::DefineCasts(module);
  graphopt::DefineRegions(module);
  graphopt::DefineTreeGuard(module);
  graphopt::DefineTensorFiles(module);
  module.def("is_dtype",
             [](std::string_view name) { return graphopt::FindDType(name).has_value(); });
  module.def(
      "save",
      [](std::string_view text, const std::filesystem::path& path) {
        graphopt::Raise(Parse(text).Save(path));
      },
      unlocked);
  module.def(
      "load",
      [](const std::filesystem::path& path) {
        return graphopt::ValueOf(graphopt::Program::Load(path)).ToJson();
      },
      unlocked);
}
