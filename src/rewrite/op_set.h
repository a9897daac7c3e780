// The ops that a host takes: the option `legalize`.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <string>

#include "rewrite/settings.h"

namespace graphopt {

inline constexpr std::string_view kLegalizeOption = "legalize", kCoreAten = "core_aten";

// Whether a value of the option is a file's path, and not the names themselves.
bool IsOpSetFile(std::string_view value);

class OpSet {
 public:
  // Empty if the option is not set. Throws Invalid for a bad file.
  explicit OpSet(const Settings& settings);

  bool empty() const { return names_.empty(); }
  // As a value of the option that needs no file.
  const std::string& spelled() const { return spelled_; }

  bool Has(std::string_view target) const;
  // Core ATen has no op that writes, yet a graph must update its buffers.
  bool allows_storing_inputs() const { return has_core_aten_; }

 private:
  void Add(std::string_view list);

  absl::flat_hash_set<std::string> names_;
  std::string spelled_;
  bool has_core_aten_ = false;
};

}  // namespace graphopt
