// Where options come from, and which one wins: docs/configuration.md.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "pipeline/registry.h"

namespace graphopt {

using Assignments = std::vector<std::pair<std::string, std::string>>;

// Takes options in rising precedence. Each method throws Invalid, naming the place and the cause.
class Configuration {
 public:
  explicit Configuration(const Registry& registry);

  // $GRAPHOPT_CONFIG, then $GRAPHOPT_OPTIONS.
  void ReadEnvironment();
  // The key `config` reads a file. Setting one of a pass's options switches the pass on.
  void Set(const std::string& key, const std::string& value, std::string_view source = {});
  // `source` is the flag or the variable that holds this KEY=VALUE.
  void Assign(const std::string& assignment, std::string_view source);

  // All that was set, with files spelled out.
  const Assignments& assignments() const { return assignments_; }
  Settings Finish() &&;

 private:
  void Read(const std::string& path);

  const Registry& registry_;
  Settings settings_;
  Assignments assignments_;
};

// Applies the assignments in order, and nothing of the environment.
Settings Configure(const Registry& registry, const Assignments& assignments);

}  // namespace graphopt
