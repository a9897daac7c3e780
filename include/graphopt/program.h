#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "graphopt/context.h"
#include "graphopt/description.h"

namespace graphopt {

struct Module;

// A verified graph, or a training program's forward and backward.
//
// Throughout this API, bad input is InvalidArgument, with a message that names the place and the
// cause. A plugin that went wrong is Aborted, and a fault of graphopt's own is Internal. Separate
// programs may be on separate threads.
class GRAPHOPT_EXPORT Program {
 public:
  // Takes JSON or the text form.
  static absl::StatusOr<Program> Parse(std::string_view text, const Context& context = {});
  static absl::StatusOr<Program> Load(const std::filesystem::path& path,
                                      const Context& context = {});
  static absl::StatusOr<Program> Build(const ProgramDescription& description,
                                       const Context& context = {});

  Program(Program&&) noexcept;
  Program& operator=(Program&&) noexcept;
  ~Program();

  // With every type, and where each node comes from.
  ProgramDescription Describe() const;
  std::string ToJson() const;
  std::string ToText() const;
  // Writes JSON. An existing file is replaced atomically, or else left as it was.
  absl::Status Save(const std::filesystem::path& path) const;

 private:
  friend struct ProgramAccess;
  Program(std::unique_ptr<Module> module, Context context);

  Context context_;
  std::unique_ptr<Module> module_;
};

}  // namespace graphopt
