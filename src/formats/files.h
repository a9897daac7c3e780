// Files. A failure throws Invalid, naming the path and the cause.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "formats/file_guard.h"
#include "ir/module.h"
#include "ops/op_table.h"

namespace graphopt {

// `role` is for the FileGuard.
std::string ReadFile(const std::filesystem::path& path, std::string_view role);
std::string ReadStandardInput();

// Takes JSON or the text form.
Module ParseModule(std::string_view text, const OpTable& ops);
Module LoadModule(const std::filesystem::path& path, const OpTable& ops);

// A reader sees the old contents or the new, never a part; after a failure, the old. A signal
// that would end the process waits until the file is in place.
void ReplaceFile(const std::filesystem::path& path, std::string_view contents);

struct NewContents {
  std::filesystem::path path;
  std::string_view contents;
};
// Likewise, and replaces none until all are written.
void ReplaceFiles(const std::vector<NewContents>& files);

}  // namespace graphopt
