#include "explain/folder.h"

#include <algorithm>
#include <optional>

#include "formats/files.h"
#include "formats/output.h"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kManifest = "manifest.json", kFormat = "graphopt artifacts";

// The files that a manifest lists, or nothing if it is not ours.
std::optional<std::vector<std::string>> ReadManifest(const fs::path& path) {
  const std::string text = ReadFile(path, kArtifactFile);
  if (text.find(kFormat) == std::string::npos) return std::nullopt;
  return At([&] { return path.string(); },
            [&] {
              const JsonTape tape = ParseJson(text);
              CheckArtifactsVersion({tape, 0});
              std::vector<std::string> names;
              for (const Json name : Member({tape, 0}, "files").items())
                names.emplace_back(name.string());
              return names;
            });
}

void MakeFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) Fail("cannot create {}: {}", folder.string(), error.message());
}

std::string WriteManifest(const Files& files) {
  Output out;
  {
    Object manifest(out);
    manifest.Text("format", kFormat);
    manifest.Key("version") << kArtifactsVersion;
    WriteList(
        manifest.Key("files"), files, [&](const auto& file) { out << Quoted{file.first}; },
        kItemPerLine);
  }
  return std::move(out << "\n").Take();
}

// A manifest may have been edited, so it is trusted only with names that stay inside the folder.
bool IsInside(const fs::path& name) {
  return name.is_relative() && std::ranges::find(name, "..") == name.end();
}

}  // namespace

Json Member(Json object, std::string_view key) {
  const std::optional<Json> value = object.Find(key);
  if (!value) Fail("the key '{}' is missing", key);
  return *value;
}

void CheckArtifactsVersion(Json document) {
  const int64_t version = Member(document, "version").integer();
  if (version > kArtifactsVersion) {
    Fail("it has version {}, but this graphopt reads up to version {}; upgrade it", version,
         kArtifactsVersion);
  }
}

void SaveFolder(const fs::path& folder, const Files& files) {
  std::error_code ignored;
  std::optional<std::vector<std::string>> earlier(std::in_place);
  if (fs::exists(folder / kManifest, ignored)) earlier = ReadManifest(folder / kManifest);
  if (!earlier) Fail("{} is not graphopt's; choose another folder", (folder / kManifest).string());

  FileGuard::WillWrite(folder / kManifest, kArtifactFile);
  for (const std::string& name : *earlier) FileGuard::WillWrite(folder / name, kArtifactFile);
  for (const auto& [name, contents] : files) FileGuard::WillWrite(folder / name, kArtifactFile);

  MakeFolder(folder);
  std::vector<NewContents> written;
  for (const auto& [name, contents] : files) {
    if (fs::exists(folder / name, ignored) && std::ranges::count(*earlier, name) == 0)
      Fail("{} is not graphopt's; choose another folder", (folder / name).string());
    MakeFolder((folder / name).parent_path());
    written.push_back({folder / name, contents});
  }
  const std::string manifest = WriteManifest(files);
  written.push_back({folder / kManifest, manifest});
  ReplaceFiles(written);  // Half of one run and half of another would mislead.

  for (const std::string& name : *earlier) {
    if (files.contains(name) || name == kManifest || !IsInside(name)) continue;
    fs::remove(folder / name, ignored);
    if (const fs::path parent = fs::path(name).parent_path(); !parent.empty()) {
      fs::remove(folder / parent, ignored);  // Only if that left it empty.
    }
  }
}

std::vector<fs::path> ListFolder(const fs::path& folder) {
  std::vector<fs::path> paths = {folder / kManifest};
  for (const std::string& name : ReadManifest(paths[0]).value_or(std::vector<std::string>()))
    paths.push_back(folder / name);
  return paths;
}

std::vector<fs::path> FindFolders(const fs::path& root) {
  std::error_code error;
  std::vector<fs::path> folders;
  for (fs::recursive_directory_iterator entry(root, fs::directory_options::skip_permission_denied,
                                              error);
       !error && entry != fs::end(entry); entry.increment(error)) {
    const fs::path& path = entry->path();
    if (path.filename() == kManifest && ReadManifest(path)) folders.push_back(path.parent_path());
  }
  if (error) Fail("cannot read the folder {}: {}", root.string(), error.message());
  if (folders.empty()) {
    Fail("{} holds no {} of graphopt's; `graphopt opt IN --artifacts DIR` writes one",
         root.string(), kManifest);
  }
  std::ranges::sort(folders);
  return folders;
}

}  // namespace graphopt
