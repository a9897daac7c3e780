// Presents a group to its op's rule, and concatenates its operands in the cheapest way: as a range
// of an earlier group, as a gather from one, or last of all as a copy.
#pragma once

#include "passes/layout/layout.h"

namespace graphopt {

class GroupOperands final : public Siblings {
 public:
  GroupOperands(const Invocation& first, absl::Span<const NodeId> members, Rewriter& rewriter,
                Layout& layout)
      : Siblings(first),
        members_(members),
        graph_(rewriter.graph()),
        rewriter_(rewriter),
        layout_(layout) {}

  int64_t count() const override { return std::ssize(members_); }
  Args Each(std::string_view name) const override;
  bool AreOnlyReaders(std::string_view name) const override;
  Arg Stack(const Args& tensors, int axis) const override;
  Arg Cat(const Args& tensors, int axis) const override;
  Arg Integers(const Shape& values) const override;

 private:
  bool CanHoldConstants() const { return rewriter_.context().module().stage == Stage::kPreGrad; }
  Arg WithOwnGradient(const Arg& concatenated, const Args& tensors) const;
  std::optional<Arg> Gather(const std::vector<ValueId>& values, int axis) const;

  absl::Span<const NodeId> members_;
  const Graph& graph_;
  Rewriter& rewriter_;
  Layout& layout_;
};

}  // namespace graphopt
