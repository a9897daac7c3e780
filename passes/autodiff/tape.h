// A new graph that grows at its end, and knows which of its values need a gradient.
#pragma once

#include "rewrite/rewriter.h"

namespace graphopt {

// Its Refs are its graph's ValueIds. Composites are broken up as they are emitted.
class Tape final : public Builder {
 public:
  // `rule` is what the origin log calls its work.
  Tape(PassContext& context, std::string_view rule);
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  Graph& graph() { return graph_; }
  const Target& target() { return rewriter_.context().target(); }
  const Type& type(Ref ref) const override { return graph_.type({ref.index}); }

  // New nodes get this origin and location, and stand before `anchor` if there is one.
  void Attribute(const Label& source, NodeId anchor = {});
  using Builder::Emit;
  Arg Emit(const Op& op, Args args) override;
  // One node, even for an op that has an expansion.
  Arg Record(const Op& op, Args args);
  // Adds a node as it is, with types that need not follow from its operands'.
  NodeId Copy(const Node& node, const Values& operands, const Types& results);
  ValueId AddInput(const Node& node, const Type& type);
  // Gives the output its operands, and removes what nothing needs.
  void Finish(const Node& output, const Values& operands);

  // While this is off, results need no gradient, whatever their operands do.
  void set_tracking(bool is_on) { is_tracking_ = is_on; }
  bool NeedsGradient(ValueId value) { return needs_gradient_[value]; }
  void RequireGradient(ValueId value) { needs_gradient_[value] = true; }
  // A value equal to `value`, whose gradient goes to `predecessor` as it is.
  ValueId Divert(ValueId value, ValueId predecessor);
  ValueId PredecessorOf(ValueId value) { return predecessors_[value]; }

 private:
  const Type* WithoutGradient(Type type);

  Pool& pool_;
  std::string_view rule_;
  Graph graph_;
  Unit unit_{graph_, /*is_subgraph=*/false};
  Rewriter rewriter_;
  Label source_;
  NodeId anchor_, last_input_;
  bool is_tracking_ = false;
  SideTable<ValueId, bool> needs_gradient_;
  SideTable<ValueId, ValueId> predecessors_;
};

}  // namespace graphopt
