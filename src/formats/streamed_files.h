// Files whose contents are made while they are written.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>
#include <vector>

namespace graphopt {

using ByteSink = std::function<void(std::string_view)>;
using ByteSource = std::function<void(const ByteSink&)>;  // Hands its bytes over piece by piece.

// `contents` must outlive it.
inline ByteSource SourceOf(std::string_view contents) {
  return [contents](const ByteSink& sink) { sink(contents); };
}

struct StreamedFile {
  std::filesystem::path path;
  ByteSource contents;
};
// Replaces all of the files or, after any failure, none. A failure throws Invalid.
void ReplaceStreamedFiles(const std::vector<StreamedFile>& files);

}  // namespace graphopt
