#include "tools/cli/outputs.h"

#include <filesystem>

namespace graphopt::cli {
namespace {

namespace fs = std::filesystem;

// Empty for whatever is never replaced, such as a terminal.
fs::path ReplacedFile(const std::string& path) {
  std::error_code error;
  if (path.empty() || path == "-") return {};
  if (fs::exists(path, error) && !fs::is_regular_file(path, error)) return {};
  return fs::weakly_canonical(fs::absolute(path, error), error);
}

}  // namespace

bool IsSameFile(const std::string& output, const std::string& other) {
  const fs::path file = ReplacedFile(output);
  return !file.empty() && file == ReplacedFile(other);
}

void CheckOutputs(const std::vector<NamedPath>& outputs, std::vector<NamedPath> inputs,
                  const OptionFlags& flags) {
  for (const std::string& path : flags.configs) inputs.push_back({"--config", path});
  if (flags.target && !IsTargetName(*flags.target)) inputs.push_back({"--target", *flags.target});
  for (const NamedPath& output : outputs) {
    for (const NamedPath& other : inputs) {
      if (IsSameFile(output.path, other.path))
        Fail("{} would overwrite {}, which is {}; name another file", output.name, output.path,
             other.name);
    }
    inputs.push_back(output);
  }
}

}  // namespace graphopt::cli
