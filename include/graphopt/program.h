#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace graphopt {

struct Module;

// A verified graph, or a training program's forward and backward.
//
// Throughout this API, bad input is InvalidArgument, with a message that names the place and the
// cause, and a fault of graphopt's own is Internal. Separate programs may be on separate threads.
class Program {
 public:
  // Takes JSON or the text form.
  static absl::StatusOr<Program> Parse(std::string_view text);
  static absl::StatusOr<Program> Load(const std::filesystem::path& path);

  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  ~Program();

  std::string ToJson() const;
  std::string ToText() const;
  // Writes JSON. An existing file is replaced atomically, or else left as it was.
  absl::Status Save(const std::filesystem::path& path) const;

 private:
  friend struct ProgramAccess;
  explicit Program(std::unique_ptr<Module> module);

  std::unique_ptr<Module> module_;
};

}  // namespace graphopt
