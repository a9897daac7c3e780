// Where the public API meets the library's insides.
#pragma once

#include <absl/status/statusor.h>

#include "graphopt/program.h"
#include "ir/error.h"
#include "ir/module.h"

namespace graphopt {

struct ProgramAccess {
  static Program Wrap(Module module) {
    return Program(std::make_unique<Module>(std::move(module)));
  }
  static Module& Unwrap(Program& program) { return *program.module_; }
};

// Lets no exception out. `Result` is a Status or a StatusOr.
template <class Result, class Work>
Result Guarded(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    return absl::InvalidArgumentError(error.what());
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace graphopt
