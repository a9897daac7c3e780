#include "formats/files.h"

#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

#include "formats/json.h"
#include "formats/text.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

void CheckLength(size_t bytes) {
  if (bytes > kMaxFileBytes) Fail("it is over the limit of {} GiB", kMaxFileBytes >> 30);
}

[[noreturn]] void FailWithErrno() { Fail("{}", std::generic_category().message(errno)); }

std::string ReadAll(FILE* file) {
  std::string text;
  if (struct stat status{}; fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode)) {
    CheckLength(status.st_size);
    text.reserve(status.st_size);
  }
  std::array<char, 1 << 14> block{};
  while (std::feof(file) == 0) {
    const size_t count = std::fread(block.data(), 1, block.size(), file);
    if (std::ferror(file) != 0) FailWithErrno();
    CheckLength(text.size() + count);
    text.append(block.data(), count);
  }
  return text;
}

}  // namespace

std::string ReadFile(const std::filesystem::path& path, std::string_view role) {
  FileGuard::Reads(path, role);
  return At([&] { return "cannot read " + path.string(); },
            [&] {
              const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rbe"),
                                                               std::fclose);
              if (!file) FailWithErrno();
              return ReadAll(file.get());
            });
}

std::string ReadStandardInput() {
  FileGuard::Reads("/dev/stdin", kGraphFile);
  return At([] { return "cannot read standard input"; }, [] { return ReadAll(stdin); });
}

Module ParseModule(std::string_view text, const OpTable& ops) {
  CheckLength(text.size());
  return IsTextForm(text) ? ParseText(text, ops) : ReadJson(text, ops);
}

Module LoadModule(const std::filesystem::path& path, const OpTable& ops) {
  const std::string text = ReadFile(path, kGraphFile);
  return At([&] { return path.string(); }, [&] { return ParseModule(text, ops); });
}

}  // namespace graphopt
