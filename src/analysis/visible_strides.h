// Whose strides must stay: those that a view, an output or an unknown op can see, directly or
// through ops that pass strides on.
#pragma once

#include <vector>

#include "analysis/storage.h"

namespace graphopt {

class VisibleStrides {
 public:
  VisibleStrides(const Graph& graph, Storage& storage);

  bool operator[](ValueId value) { return is_visible_[value]; }

  // Call these once `storage` knows of the change.
  void OnInsert(NodeId node);
  void OnReplace(ValueId old_value, ValueId new_value);

 private:
  void Expose(ValueId value);

  const Graph& graph_;
  Storage& storage_;
  SideTable<ValueId, bool> is_visible_;
  SideTable<NodeId, bool> has_visible_result_;
  std::vector<ValueId> open_;
};

}  // namespace graphopt
