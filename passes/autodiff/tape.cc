#include "passes/autodiff/tape.h"

namespace graphopt {

Tape::Tape(PassContext& context, std::string_view rule)
    : Builder(context.typer().ops()),
      pool_(*context.module().pool),
      rule_(rule),
      rewriter_(context, unit_) {
  anchor_ = graph_.Insert({.syntax = pool_.Intern(Syntax{.kind = NodeKind::kOutput})}, {}, {});
}

void Tape::Attribute(const Label& source, NodeId anchor) {
  source_ = source;
  anchor_ = anchor ? anchor : graph_.last();
}

Arg Tape::Emit(const Op& op, Args args) {
  if (op.expansion()) return op.expansion()(*this, {op, args, *this, {}});
  return Record(op, std::move(args));
}

Arg Tape::Record(const Op& op, Args args) {
  bool is_reached = false;
  for (size_t i = 0; is_tracking_ && i < args.size(); ++i) {
    if (!op.PassesGradientTo(i)) continue;
    args[i].ForEachRef([&](Ref ref) { is_reached |= NeedsGradient({ref.index}); });
  }
  rewriter_.InsertBefore(anchor_);
  Arg emitted = rewriter_.Emit(op, std::move(args));
  const NodeId id = graph_.previous(anchor_);
  graph_[id].label.location = source_.location;
  for (const ValueId result : graph_.results(id)) {
    const Type& type = graph_.type(result);
    needs_gradient_[result] = is_reached && type.is_tensor() &&
                              CategoryOf(type.dtype) >= Category::kFloat &&
                              graph_.result_index(result) < op.differentiable_results;
    rewriter_.Keep(result);
  }
  rewriter_.Credit(source_.origin);
  rewriter_.Commit({rewriter_.context().pass().name, rule_});
  return emitted;
}

const Type* Tape::WithoutGradient(Type type) {
  type.requires_grad = false;
  return pool_.Intern(type);
}

NodeId Tape::Copy(const Node& node, const Values& operands, const Types& results) {
  Types types;
  for (const Type* type : results) types.push_back(WithoutGradient(*type));
  const NodeId id = graph_.Insert(node, operands, types, anchor_);
  graph_[id].has_recorded_types = node.is_call();
  graph_[id].mode.grad = true;
  for (const ValueId result : graph_.results(id)) graph_.label(result).origin = node.label.origin;
  return id;
}

ValueId Tape::AddInput(const Node& node, const Type& type) {
  const NodeId anchor = last_input_ ? graph_.next(last_input_) : graph_.first();
  last_input_ = graph_.Insert(node, {}, {WithoutGradient(type)}, anchor);
  return graph_.result(last_input_);
}

ValueId Tape::Divert(ValueId value, ValueId predecessor) {
  const ValueId diverted = ToValue(Emit("alias", {ToArg(value)}));
  RequireGradient(diverted);
  predecessors_[diverted] = predecessor;
  return diverted;
}

void Tape::Finish(const Node& output, const Values& operands) {
  graph_[graph_.last()] = output;
  graph_.SetOperands(graph_.last(), operands);
  for (const NodeId id : graph_.nodes_reversed()) {
    if (!graph_.is_used(id) && IsRemovable(graph_, id)) graph_.Erase(id);
  }
}

}  // namespace graphopt
