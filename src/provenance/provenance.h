// Resolves the origin log into names of input nodes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/module.h"

namespace graphopt {

class Provenance {
 public:
  explicit Provenance(const OriginLog& log) : log_(log) {}

  // The input nodes that `origin` descends from, in the input's order.
  std::vector<OriginId> SourcesOf(OriginId origin);

 private:
  const OriginLog& log_;
  SideTable<OriginId, uint32_t> last_visits_;
  uint32_t visit_ = 0;
};

// Which input nodes became which of the module's, and the reverse, as the JSON that Inductor logs
// and tlparse reads. It covers all the module's graphs.
std::string WriteNodeMappings(const Module& module);

}  // namespace graphopt
