// The folder of a user's own targets, which the option `target_folder` names.
#pragma once

#include <map>
#include <string>

namespace graphopt {

// The path of each NAME.yaml or NAME.yml, by name. Throws Invalid if a name has both.
std::map<std::string, std::string> TargetFilesIn(const std::string& folder);

}  // namespace graphopt
