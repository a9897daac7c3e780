// The values that symbolic sizes take in one run.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace graphopt {

class SizeBinding {
 public:
  // Sizes at which to run `graph`. The first has each symbol's example, or else a small legal size.
  // The others all differ from it, and may break rules that the graph does not state.
  static std::vector<SizeBinding> Candidates(const Graph& graph);

  // Binds the symbols that stand alone in `declared` to their sizes in `concrete`.
  void Learn(const Type& declared, const Type& concrete);

  // Undecided if a symbol has no value.
  int64_t Resolve(const Size& size) const;
  Type Resolve(Type type) const;
  Arg Resolve(Arg arg) const;

  std::string ToString() const;  // "m = 2, n = 6"

 private:
  std::map<std::string, int64_t> values_;
};

}  // namespace graphopt
