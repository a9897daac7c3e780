#include "graphopt/program.h"

#include "api/boundary.h"
#include "api/descriptions.h"
#include "formats/files.h"
#include "formats/json.h"
#include "formats/text.h"

namespace graphopt {
namespace {

template <class Reader>
absl::StatusOr<Program> Read(const Context& context, const Reader& read) {
  return Guarded<absl::StatusOr<Program>>(
      [&] { return ProgramAccess::Wrap(read(*ProgramAccess::Unwrap(context).ops), context); });
}

}  // namespace

Program::Program(std::unique_ptr<Module> module, Context context)
    : context_(std::move(context)), module_(std::move(module)) {}
Program::Program(Program&&) noexcept = default;
Program& Program::operator=(Program&&) noexcept = default;
Program::~Program() = default;

absl::StatusOr<Program> Program::Parse(std::string_view text, const Context& context) {
  return Read(context, [&](const OpTable& ops) { return ParseModule(text, ops); });
}

absl::StatusOr<Program> Program::Load(const std::filesystem::path& path, const Context& context) {
  return Read(context, [&](const OpTable& ops) { return LoadModule(path, ops); });
}

absl::StatusOr<Program> Program::Build(const ProgramDescription& description,
                                       const Context& context) {
  return Read(context, [&](const OpTable& ops) { return BuildModule(description, ops); });
}

ProgramDescription Program::Describe() const { return DescribeModule(*module_); }
std::string Program::ToJson() const { return WriteJson(*module_); }
std::string Program::ToText() const { return PrintText(*module_); }

absl::Status Program::Save(const std::filesystem::path& path) const {
  return Guarded<absl::Status>([&] {
    ReplaceFile(path, ToJson());
    return absl::OkStatus();
  });
}

}  // namespace graphopt
