#pragma once

#include <absl/status/status.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/export.h"
#include "graphopt/plugin.h"

namespace graphopt {

struct Catalog;

// The ops, passes and pipelines that a program is read and optimized with.
//
// Copies are cheap and independent, and a program keeps the context as it was when it was made.
// Threads may share one that none of them adds to. An addition that fails changes nothing.
class GRAPHOPT_EXPORT Context {
 public:
  // The built-in ones.
  Context();

  // The library stays loaded until the process ends.
  absl::Status LoadPlugin(const std::filesystem::path& library);
  // Adds the host's own ops and passes, as a plugin would. Messages call them by `name`.
  absl::Status Extend(const std::string& name, std::function<void(plugin::Registry&)> define) {
    plugin::detail::Definition definition{std::move(define)};
    return Extend({GRAPHOPT_ABI_VERSION, name.c_str(), plugin::detail::Borrow(definition)});
  }
  absl::Status Extend(const GraphoptPlugin& plugin);

  // Names a list of passes and earlier pipelines, for the option `passes`. One that repeats does so
  // until nothing changes.
  absl::Status AddPipeline(const std::string& name, const std::vector<std::string>& steps,
                           bool repeats = false);

 private:
  friend struct ProgramAccess;
  std::shared_ptr<const Catalog> catalog_;
};

}  // namespace graphopt
