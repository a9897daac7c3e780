#include "io/files.h"

#include <cerrno>
#include <fstream>
#include <random>
#include <sstream>

#include "io/json.h"
#include "io/text.h"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

std::error_code LastError() { return {errno, std::generic_category()}; }

std::error_code Write(const fs::path& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  file.write(contents.data(), static_cast<std::streamsize>(contents.size()));
  file.close();
  return file ? std::error_code() : LastError();
}

std::error_code WriteAndRename(const fs::path& path, std::string_view contents) {
  std::error_code error, ignored;
  const fs::file_status old = fs::status(path, ignored);
  // A device or a pipe cannot be replaced, and holds nothing that could be lost.
  if (fs::exists(old) && !fs::is_regular_file(old)) return Write(path, contents);
  const fs::path target = fs::weakly_canonical(path, error);  // A link stays a link.
  if (error) return error;
  const fs::path draft =
      target.parent_path() / fmt::format(".graphopt-{:08x}.tmp", std::random_device()());
  error = Write(draft, contents);
  if (!error && fs::exists(old)) fs::permissions(draft, old.permissions(), ignored);
  if (!error) fs::rename(draft, target, error);
  if (error) fs::remove(draft, ignored);
  return error;
}

}  // namespace

Module ParseModule(std::string_view text, const OpTable& ops) {
  return IsTextForm(text) ? ParseText(text, ops) : ReadJson(text, ops);
}

std::string ReadFile(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  file.peek();  // A directory opens, and fails only when read.
  if (!file.is_open() || file.bad())
    Fail("cannot read {}: {}", path.string(), LastError().message());
  std::ostringstream text;
  text << file.rdbuf();
  return std::move(text).str();
}

Module LoadModule(const fs::path& path, const OpTable& ops) {
  const std::string text = ReadFile(path);
  return At([&] { return path.string(); }, [&] { return ParseModule(text, ops); });
}

void ReplaceFile(const fs::path& path, std::string_view contents) {
  if (const std::error_code error = WriteAndRename(path, contents)) {
    Fail("cannot write {}: {}", path.string(), error.message());
  }
}

}  // namespace graphopt
