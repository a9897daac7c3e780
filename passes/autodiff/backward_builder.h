// The builder that derivative rules see: one that takes values of both graphs.
#pragma once

#include <utility>
#include <vector>

#include "passes/autodiff/tape.h"

namespace graphopt {

class BackwardBuilder final : public Builder {
 public:
  BackwardBuilder(PassContext& context, Tape& forward);

  static Arg FromForward(ValueId value) { return Ref{value.index * 2}; }
  static Arg FromBackward(ValueId value) { return Ref{value.index * 2 + 1}; }
  const Type& type(Ref ref) const override;

  // What follows is the derivative of this node of the forward.
  void Differentiating(NodeId node);
  // Where `concat` gathers a batch's operands, lets one of its gradients descend from that sibling.
  void CreditSibling(NodeId concat, const Arg& gradients, size_t index);
  using Builder::Emit;
  Arg Emit(const Op& op, Args args) override;
  ValueId AddTangent(ValueId result);
  // The value in the backward. One of the forward is saved for that.
  ValueId InBackward(Ref ref);

  Tape& backward() { return backward_; }
  // Each saved value, with the placeholder's that receives it.
  const std::vector<std::pair<ValueId, ValueId>>& saved() const { return saved_; }

 private:
  void SaveSymbols();
  bool IsOverwritten(ValueId value);

  Module& module_;
  Tape& forward_;
  Tape backward_;
  const Syntax* placeholder_;
  SideTable<ValueId, ValueId> receivers_;
  SideTable<ValueId, bool> is_written_;
  std::vector<std::pair<ValueId, ValueId>> saved_;
};

}  // namespace graphopt
