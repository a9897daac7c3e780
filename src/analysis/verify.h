#pragma once

#include <absl/container/flat_hash_set.h>

#include <string>
#include <vector>

#include "analysis/typer.h"

namespace graphopt {

// Throws Invalid, naming the node, unless the module is well formed: values are defined before
// their uses, types follow from the rules, and a forward and its backward fit together.
void Verify(const Module& module, Typer& typer);

// How the types that a file recorded compare with the op table's.
struct TypeAudit {
  size_t inferred = 0;
  std::vector<std::string> not_inferred;  // The target of each such call.
  std::vector<std::string> disagreements;
};
TypeAudit AuditTypes(const Module& module, Typer& typer);

std::vector<NodeId> Placeholders(const Graph& graph);

// The symbols that can be read off a graph's inputs at run time.
class InputSymbols {
 public:
  explicit InputSymbols(const Graph& graph);
  bool CanCompute(const Size& size) const;

 private:
  absl::flat_hash_set<std::string> names_;
};

}  // namespace graphopt
