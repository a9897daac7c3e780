// Asks the runtime whether it takes one call, at given row types.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <variant>

#include "passes/fuse/rows.h"

namespace graphopt {

class RowCalls {
 public:
  RowCalls(const Graph& graph, Pool& pool) : graph_(graph), pool_(pool) {}

  // The value's row type, with the rows on that axis. Null if it has another symbolic size.
  const Type* RowType(ValueId value, std::optional<int> axis);
  // Throws Undecided with the reason, if it does not.
  RowCall Fit(NodeId id, const Types& operands, const Size& rows);

 private:
  Call WithoutRowCount(NodeId id, const Types& operands, const Size& rows) const;

  const Graph& graph_;
  Pool& pool_;
  absl::flat_hash_map<std::pair<const Type*, int>, const Type*> row_types_;
  absl::flat_hash_map<std::tuple<const Call*, Types, const Type*>,
                      std::variant<RowCall, std::string>>
      answers_;
};

}  // namespace graphopt
