// Which tensors the options of the running pass ask to have quantized.
#pragma once

#include <string>
#include <vector>

#include "rewrite/pass.h"

namespace graphopt {

// `things` is what the pass quantizes, for the help.
std::vector<Option> SelectionOptions(std::string_view things, double size_in_mb);

class Selection {
 public:
  explicit Selection(PassContext& context);

  bool names_modules() const { return !included_.empty() || !excluded_.empty(); }
  // Each says nothing, or why not. `places` are where the tensor is made, and where it is read.
  Outcome CheckSize(const Type& type) const;
  Outcome CheckModules(const std::vector<LocationId>& places) const;
  // A pattern that matches no module of the program is likely a typo.
  void WarnOfUnmatchedPatterns() const;

 private:
  PassContext& context_;
  std::vector<std::string> included_, excluded_;
};

}  // namespace graphopt
