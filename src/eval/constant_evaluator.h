// Computes the values that depend on weights alone, a few thousand elements at a time.
//
// It asks each call for the elements at some positions of its result. A view or a concat asks its
// operands for other positions, and a pointwise call runs on what its operands answer. So none of
// those holds a whole tensor. Any other call runs whole, and must be small.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "eval/machine.h"
#include "formats/stored_tensor.h"
#include "ir/module.h"

namespace graphopt {

class ConstantEvaluator {
 public:
  // It keeps a copy of the module's graph as it is now. `weights` are bound.
  ConstantEvaluator(const OpTable& ops, const Module& module, StoredTensors weights);

  // A node without effects, whose operands have been admitted. Throws why it cannot be computed.
  void Admit(NodeId id);
  // The elements of a value whose node has been admitted, in row-major order.
  void Write(ValueId value, const ByteSink& sink);

 private:
  enum class Way : uint8_t { kWeight, kSameOrder, kView, kConcat, kPointwise, kWhole };
  using Positions = std::vector<int64_t>;

  Way ChooseWay(NodeId id) const;
  void CheckWhole(NodeId id) const;
  void LocateViews(NodeId id);

  Elements Gather(ValueId value, const Positions& positions);
  Elements GatherFromConcat(NodeId id, const Positions& positions);
  Elements GatherPointwise(NodeId id, const Positions& positions);
  const Elements& Whole(ValueId value);
  void RunWhole(NodeId id);
  void Keep(ValueId value, Elements elements);
  // Frees what was kept, if it is more than `allowance`.
  void Trim(double allowance);

  std::shared_ptr<Pool> pool_;
  Graph graph_;
  StoredTensors weights_;
  ReferenceMachine machine_;
  double budget_;  // In elements.
  SideTable<NodeId, Way> ways_;
  SideTable<NodeId, int64_t> efforts_;          // How many calls one element takes.
  absl::flat_hash_map<ValueId, Tensor> views_;  // Of an operand that is taken to be contiguous.
  std::map<ValueId, Elements> kept_;
  double kept_count_ = 0;
  absl::flat_hash_set<const StoredTensor*> touched_;
};

}  // namespace graphopt
