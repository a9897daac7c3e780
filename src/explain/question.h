// What someone typed after `explain`, read in every way that it can be.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "explain/optimization_record.h"
#include "explain/paths.h"
#include "pipeline/registry.h"

namespace graphopt {

class Question {
 public:
  explicit Question(std::string_view typed);

  bool NamesLineOf(const Location& location) const;
  // Throws Invalid, with what could have been asked of these records instead.
  [[noreturn]] void Refuse(absl::Span<const OptimizationRecord> records,
                           const Registry& registry) const;

  std::string text;
  PathPattern pattern;
  std::string sliced_node;  // With `slice`, if it reads as `node[slice]`.
  size_t slice = 0;

 private:
  bool NamesFileOf(const Location& location) const;

  std::string file_;
  std::optional<int64_t> line_;
};

}  // namespace graphopt
