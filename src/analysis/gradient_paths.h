// Which outputs can send each value a gradient.
//
// A loss may use any subset of the outputs, and what it leaves out keeps a gradient of None. Two
// values may therefore be concatenated into one tensor only if they get gradients from the same
// outputs.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "ir/graph.h"

namespace graphopt {

class GradientPaths {
 public:
  // Equal ids mean equal sets of outputs, though equal sets can have different ids.
  using Set = uint32_t;
  static constexpr Set kEmpty = 0;

  explicit GradientPaths(const Graph& graph);

  Set operator[](ValueId value) { return sets_[value]; }
  // The nearest write or unknown op behind which the set is not known, as a set of its own.
  Set HiddenPart(Set set) const { return hidden_parts_[set]; }
  NodeId HiderOf(Set hidden_part) const { return hiders_.at(hidden_part); }
  // Whether any output takes a gradient.
  bool is_differentiable() const { return parts_.size() > 1; }

  // For a node that a rewrite added, once its results have their sets.
  void OnInsert(NodeId node);
  void OnReplace(ValueId old_value, ValueId new_value) { Add(new_value, sets_[old_value]); }

 private:
  Set Distinct(NodeId hider = {});
  void Add(ValueId value, Set set);
  Set Union(Set a, Set b);

  const Graph& graph_;
  SideTable<ValueId, Set> sets_;
  std::vector<std::pair<Set, Set>> parts_ = {{kEmpty, kEmpty}};  // What each set is a union of.
  std::vector<Set> hidden_parts_ = {kEmpty};
  absl::flat_hash_map<Set, NodeId> hiders_;
  absl::flat_hash_map<std::pair<Set, Set>, Set> unions_;
};

}  // namespace graphopt
