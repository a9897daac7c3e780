#include "python/tuning.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <stdexcept>

#include "api/boundary.h"
#include "backends/folder.h"
#include "backends/tuning/fitted_table.h"
#include "formats/files.h"
#include "pipeline/configuration.h"

namespace graphopt {
namespace {

using Spelled = std::map<std::string, std::string>;

Assignments ExpandOptions(const Context& context, const Assignments& options) {
  Configuration configuration(ProgramAccess::Unwrap(context).registry);
  configuration.ReadEnvironment();
  for (const auto& [key, value] : options) configuration.Set(key, value);
  Assignments assignments = configuration.assignments();
  std::move(configuration).Finish();  // Only here is it known which line names a bad file.
  return assignments;
}

Settings SettingsOf(const Context& context, const Assignments& options) {
  return Configure(ProgramAccess::Unwrap(context).registry, options);
}

TuningTable TableOf(const Settings& settings) {
  return settings.tuning_table() != nullptr ? *settings.tuning_table() : TuningTable();
}

std::string PrintFiles(const Settings& settings) {
  return PrintTarget(*settings.cpu_target()) + PrintTarget(*settings.gpu_target()) +
         PrintTable(TableOf(settings));
}

// The entries as JSON, and each report with whether it is notable.
std::pair<std::string, std::vector<std::pair<std::string, bool>>> FitCall(
    const Settings& settings, const std::string& op, const std::string& dtype,
    std::tuple<int64_t, int64_t, int64_t, int64_t> sizes, bool has_mx_scales, bool has_static_k) {
  const auto [batch, m, n, k] = sizes;
  const auto* found = std::ranges::find(kMatmulOpNames, op);
  const MatmulCall call{
      {MatmulOp(found - kMatmulOpNames.begin()), FindDType(dtype), batch, m, n, k, has_mx_scales},
      "",
      has_static_k};
  if (found == kMatmulOpNames.end() || !call.matmul.is_complete() ||
      settings.tuning_table() == nullptr)
    return {"[]", {}};
  const FittedMatmul fitted =
      FitMatmul(*settings.tuning_table(), call.matmul, *settings.gpu_target());
  std::vector<std::pair<std::string, bool>> reports;
  for (const Contest::Choice& choice : fitted.contest.choices) {
    reports.emplace_back(
        fmt::format("{}: {}: {}", choice.name, fitted.contest.subject, choice.outcome),
        choice.is_notable);
  }
  return {WriteLookupEntries(call, fitted.settings), reports};
}

Decisions ParsePolicies(const Spelled& spelled) {
  Decisions decisions;
  for (const auto& [name, policy] : spelled) decisions[name] = ParsePolicy(policy);
  return decisions;
}

std::string TableWith(const Settings& settings, const Spelled& policies,
                      const std::string& otherwise) {
  return PrintTable({ParsePolicies(policies), ParsePolicy(otherwise), TableOf(settings).matmuls});
}

using ChoiceTuple = std::tuple<std::string, std::string, std::optional<double>>;
std::string Record(const TuningLog& log, const std::string& subject,
                   const std::vector<ChoiceTuple>& choices) {
  Contest contest{subject};
  for (const auto& [name, outcome, seconds] : choices)
    contest.choices.push_back({name, outcome, seconds});
  return log.Record({contest});
}

}  // namespace

Spelled SpellPolicies(const Decisions& decisions) {
  Spelled spelled;
  for (const auto& [name, policy] : decisions)
    spelled[name] = kPolicyNames[static_cast<size_t>(policy)];
  return spelled;
}

void DefineTuning(nanobind::module_& module) {
  nanobind::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_Format(PyExc_ValueError, "%s", error.what());
    }
  });
  module.def("is_same_file", IsSameFile);
  module.def("guarding_files", [](const nanobind::callable& work) {
    const FileGuard guard;
    return work();
  });
  module.def("expand_options", ExpandOptions);
  module.def("built_in_targets", BuiltInTargetNames);
  module.def("target_files", TargetFilesIn);
  module.def("save_target", [](const std::string& source, const std::string& path) {
    ReplaceFile(path, PrintTarget(*LoadTarget(source)));
  });
  module.def("add_decisions", [](const std::string& path, const Spelled& policies) {
    AddDecisions(path, ParsePolicies(policies));
  });
  nanobind::class_<Settings>(module, "Files")
      .def(nanobind::new_(&SettingsOf))
      .def("contents", PrintFiles)
      .def("decisions",
           [](const Settings& settings) { return SpellPolicies(TableOf(settings).decisions); })
      .def("table_with", TableWith)
      .def("has_matmuls",
           [](const Settings& settings) { return !TableOf(settings).matmuls.empty(); })
      .def("fit", FitCall);
  nanobind::class_<TuningLog>(module, "TuningLog").def(nanobind::init<>()).def("record", Record);
}

}  // namespace graphopt
