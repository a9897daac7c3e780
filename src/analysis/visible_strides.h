// Whose strides must stay: those that a view, an output or an unknown op can see, directly or
// through ops that pass strides on.
#pragma once

#include <vector>

#include "analysis/storage.h"

namespace graphopt {

class VisibleStrides {
 public:
  VisibleStrides(const Graph& graph, Storage& storage);

  bool operator[](ValueId value) { return static_cast<bool>(observers_[value]); }
  // A node that sees them. It may have been erased since.
  NodeId ObserverOf(ValueId value) { return observers_[value]; }

  // Call these once `storage` knows of the change.
  void OnInsert(NodeId node);
  void OnReplace(ValueId old_value, ValueId new_value);

 private:
  void Expose(ValueId value, NodeId observer);

  const Graph& graph_;
  Storage& storage_;
  SideTable<ValueId, NodeId> observers_;
  SideTable<NodeId, bool> has_visible_result_;
  std::vector<ValueId> open_;
};

}  // namespace graphopt
