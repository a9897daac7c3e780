#include "explain/sources.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "formats/file_guard.h"

namespace graphopt {
namespace {

constexpr int64_t kContextLines = 4;

std::vector<std::string> ReadLines(const std::string& path) {
  std::error_code ignored;
  if (!path.ends_with(".py") || !std::filesystem::is_regular_file(path, ignored)) return {};
  FileGuard::Reads(path, "the model's source");
  std::ifstream file(path);
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);)
    lines.emplace_back(absl::StripTrailingAsciiWhitespace(line));
  return lines;
}

}  // namespace

SourceLines GatherSources(absl::Span<const Location> locations) {
  SourceLines sources;
  for (const Location& location : locations) {
    if (!location.file.empty()) sources[location.file].emplace(location.line, location.code);
  }
  for (auto& [path, recorded] : sources) {
    const std::vector<std::string> lines = ReadLines(path);
    const auto agrees = [&](const auto& record) {
      const auto& [number, code] = record;
      return number >= 1 && number <= std::ssize(lines) &&
             lines[number - 1].find(code) != std::string::npos;
    };
    if (!std::ranges::all_of(recorded, agrees)) continue;
    for (const auto& [number, code] : std::exchange(recorded, {})) {
      const int64_t last = std::min<int64_t>(number + kContextLines, std::ssize(lines));
      for (int64_t each = std::max<int64_t>(1, number - kContextLines); each <= last; ++each)
        recorded[each] = lines[each - 1];
    }
  }
  return sources;
}

}  // namespace graphopt
