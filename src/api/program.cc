#include "graphopt/program.h"

#include "api/boundary.h"
#include "io/files.h"
#include "io/json.h"
#include "io/text.h"

namespace graphopt {

Program::Program(std::unique_ptr<Module> module) : module_(std::move(module)) {}
Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

absl::StatusOr<Program> Program::Parse(std::string_view text) {
  return Guarded<absl::StatusOr<Program>>(
      [&] { return ProgramAccess::Wrap(ParseModule(text, OpTable::BuiltIn())); });
}

absl::StatusOr<Program> Program::Load(const std::filesystem::path& path) {
  return Guarded<absl::StatusOr<Program>>(
      [&] { return ProgramAccess::Wrap(LoadModule(path, OpTable::BuiltIn())); });
}

std::string Program::ToJson() const { return WriteJson(*module_); }
std::string Program::ToText() const { return PrintText(*module_); }

absl::Status Program::Save(const std::filesystem::path& path) const {
  return Guarded<absl::Status>([&] {
    ReplaceFile(path, ToJson());
    return absl::OkStatus();
  });
}

}  // namespace graphopt
