// The extension module graphopt._core. Graphs cross as JSON text; _core.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "api/boundary.h"
#include "api/edits.h"
#include "api/job.h"
#include "graphopt/optimize.h"
#include "graphopt/program.h"
#include "io/json.h"
#include "python/op_schemas.h"

namespace graphopt {
namespace {

// nanobind turns these into ValueError and RuntimeError.
void Raise(const absl::Status& status) {
  if (status.ok()) return;
  const std::string message(status.message());
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(message);
  throw std::runtime_error(message);
}

template <class T>
T ValueOf(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

Program Parse(std::string_view text) { return ValueOf(Program::Parse(text)); }

std::pair<std::string, std::string> OptimizeText(std::string_view text, const Options& options) {
  Program program = Parse(text);
  std::string summary = ValueOf(Optimize(program, options));
  return {program.ToJson(), std::move(summary)};
}

std::tuple<std::string, std::string, std::string> EditText(std::string_view text,
                                                           const Options& options) {
  const Module before = ReadJson(text, OpTable::BuiltIn(), Author::kTracer);
  Program after = ProgramAccess::Wrap(before);
  std::string summary = ValueOf(Optimize(after, options));
  return {after.ToJson(), WriteEdits(before, ProgramAccess::Unwrap(after)), std::move(summary)};
}

std::map<std::string, OptionValue> ResolveOptions(const Options& options) {
  OptimizeText("graph() { return None }",
               options);  // Only a run looks up the passes and the target.
  return Configure(BuiltInPasses(), options).All();
}

}  // namespace
}  // namespace graphopt

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param): the macro's own.
  using graphopt::Parse;
  const nanobind::call_guard<nanobind::gil_scoped_release> unlocked;
  module.def("canonicalize", [](std::string_view text) { return Parse(text).ToJson(); }, unlocked);
  module.def("to_text", [](std::string_view text) { return Parse(text).ToText(); }, unlocked);
  module.def("op_schemas", graphopt::OpSchemas);
  module.def("optimize", graphopt::OptimizeText, unlocked);
  module.def("is_dtype",
             [](std::string_view name) { return graphopt::FindDType(name).has_value(); });
  module.def("edit", graphopt::EditText, unlocked);
  module.def("resolve_options", graphopt::ResolveOptions, unlocked);
  module.def(
      "save",
      [](std::string_view text, const std::string& path) {
        graphopt::Raise(Parse(text).Save(path));
      },
      unlocked);
  module.def(
      "load",
      [](const std::string& path) {
        return graphopt::ValueOf(graphopt::Program::Load(path)).ToJson();
      },
      unlocked);
}
