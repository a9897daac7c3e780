#include "backends/folder.h"

#include <filesystem>

#include "ir/error.h"

namespace graphopt {

std::map<std::string, std::string> TargetFilesIn(const std::string& folder) {
  std::map<std::string, std::string> files;
  if (folder.empty()) return files;
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator(folder, error)) {
    const std::filesystem::path& path = file.path();
    const std::string name = path.stem();
    // Editors and archivers leave hidden files that end the same way.
    if (name.starts_with('.') || (path.extension() != ".yaml" && path.extension() != ".yml"))
      continue;
    if (!files.emplace(name, path).second)
      Fail("{0} has both {1}.yaml and {1}.yml; keep one", folder, name);
  }
  if (error) Fail("cannot read the folder {}: {}", folder, error.message());
  return files;
}

}  // namespace graphopt
