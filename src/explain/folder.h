// A folder of artifacts, and its manifest. A failure throws Invalid.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "formats/json_text.h"

namespace graphopt {

inline constexpr int64_t kArtifactsVersion = 1;

// Contents, by path within a folder.
using Files = std::map<std::string, std::string>;

// Writes the manifest last, and removes the files that only an earlier manifest listed. It
// replaces no file that was not listed.
void SaveFolder(const std::filesystem::path& folder, const Files& files);
// The manifest, and what it lists.
std::vector<std::filesystem::path> ListFolder(const std::filesystem::path& folder);

// The folders at or below `root` that have a manifest of ours, in order. There is at least one.
std::vector<std::filesystem::path> FindFolders(const std::filesystem::path& root);

// The value under a key that must be there.
Json Member(Json object, std::string_view key);
// For any of the folder's documents.
void CheckArtifactsVersion(Json document);

}  // namespace graphopt
