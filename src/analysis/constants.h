// Which nodes give the same results on every run, for as long as the frozen weights stay as they
// are. A host may compute those once: see the option `assume_folding`.
#pragma once

#include "analysis/storage.h"

namespace graphopt {

class Constants {
 public:
  Constants(const Graph& graph, Storage& storage);

  bool operator[](NodeId node) { return is_constant_[node]; }
  void OnInsert(NodeId node) { is_constant_[node] = Decide(node); }

 private:
  bool Decide(NodeId node);

  const Graph& graph_;
  Storage& storage_;
  SideTable<NodeId, bool> is_constant_;
};

}  // namespace graphopt
