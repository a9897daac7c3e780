#include "analysis/constants.h"

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

// A kept result takes memory for good, so it may outgrow its operands only this far.
constexpr double kMaxGrowth = 2, kFreeBytes = 1 << 20;

bool IsStatic(const Type& type) {
  return type.is_tensor() && std::ranges::all_of(type.shape, &Size::is_constant);
}

bool HasSymbols(const Call& call) {
  bool found = false;
  for (const Arg& arg : call.args) {
    arg.ForEachLeaf(
        [&](const Arg& leaf) { found |= leaf.is<Size>() && !leaf.get<Size>().is_constant(); });
  }
  return found;
}

}  // namespace

Constants::Constants(const Graph& graph, Storage& storage) : graph_(graph), storage_(storage) {
  for (const NodeId id : graph.nodes()) OnInsert(id);
}

bool Constants::Decide(NodeId id) {
  const Node& node = graph_[id];
  double bytes = 0, allowance = kFreeBytes;
  for (const ValueId operand : graph_.operands(id)) {
    if (!is_constant_[graph_.producer(operand)]) return false;
    allowance += kMaxGrowth * graph_.type(operand).bytes();
  }
  for (const ValueId result : graph_.results(id)) {
    const Type& type = graph_.type(result);
    if (!IsStatic(type) || type.requires_grad || storage_.IsWritten(result)) return false;
    if (node.is_call() && storage_.Escapes(result)) return false;
    bytes += type.bytes();
  }
  if (node.kind() == NodeKind::kPlaceholder) return node.syntax->role != Role::kInput;
  if (node.kind() == NodeKind::kGetAttr) return node.syntax->value.has_value();
  return node.call != nullptr && IsRemovable(graph_, id) && !HasSymbols(*node.call) &&
         (bytes <= allowance || ViewedOperand(graph_, id));
}

}  // namespace graphopt
