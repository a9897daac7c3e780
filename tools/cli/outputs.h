// Keeps a slip on the command line from overwriting a file that the command needs.
#pragma once

#include <string>
#include <vector>

#include "tools/cli/commands.h"

namespace graphopt::cli {

struct NamedPath {
  std::string name;  // As in the usage: "IN", "--stats".
  std::string path;
};

bool IsSameFile(const std::string& output, const std::string& other);

// Throws Invalid if one of `outputs` is another of them, or one of `inputs`. An output that is a
// new version of an input may replace it, so the caller leaves that input out. The configurations
// and the target that `flags` name count as inputs.
void CheckOutputs(const std::vector<NamedPath>& outputs, std::vector<NamedPath> inputs,
                  const OptionFlags& flags = {});

}  // namespace graphopt::cli
