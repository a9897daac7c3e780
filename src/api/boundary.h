// Where the public API meets the library's insides.
#pragma once

#include <absl/status/statusor.h>

#include "graphopt/program.h"
#include "plugin/catalog.h"

namespace graphopt {

struct ProgramAccess {
  static Program Wrap(Module module, const Context& context) {
    return {std::make_unique<Module>(std::move(module)), context};
  }
  static Context Wrap(Catalog catalog) {
    Context context;
    context.catalog_ = std::make_shared<Catalog>(std::move(catalog));
    return context;
  }
  static Module& Unwrap(Program& program) { return *program.module_; }
  static const Module& Unwrap(const Program& program) { return *program.module_; }
  static const Catalog& Unwrap(const Context& context) { return *context.catalog_; }
  static const Catalog& CatalogOf(const Program& program) { return Unwrap(program.context_); }
};

inline SourceLine ToSourceLine(const Module& module, LocationId id) {
  if (!id) return {};
  const auto& [file, line, code, path] = module.locations[id.index];
  return {file, line, code, path};
}

// Lets no exception out. `Result` is a Status or a StatusOr.
template <class Result, class Work>
Result Guarded(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    return absl::InvalidArgumentError(error.what());
  } catch (const PluginFault& fault) {
    return absl::AbortedError(fault.what());
  } catch (const Cancelled& cancelled) {
    return absl::CancelledError(cancelled.what());
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace graphopt
