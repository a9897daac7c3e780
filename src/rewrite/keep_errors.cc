// Asserts what removed calls would have checked of their symbolic sizes.
#include <algorithm>
#include <array>

#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

struct Comparison {
  std::string_view op, sign;
};
// In the order of Condition::Relation.
constexpr auto kComparisons = std::to_array<Comparison>(
    {{"operator.eq", "=="}, {"operator.ne", "!="}, {"operator.le", "<="}});

}  // namespace

std::vector<Condition> Rewriter::WrapperConditionsOf(NodeId id) {
  const Node& node = graph_[id];
  if (context_.backend().host.is_torch_compile || node.syntax == nullptr ||
      !node.call->op->wrapper_check)
    return {};
  return RecordConditions([&] { ops().Bind(*node.syntax, OperandScope(graph_, id)); });
}

const Typing& Rewriter::TypingOf(NodeId id) {
  return context_.typer().Infer(graph_[id].call, graph_[id].mode,
                                TypesOf(graph_, graph_.operands(id)));
}

std::vector<Condition> Rewriter::ConditionsOf(NodeId id) {
  if (context_.backend().host.is_torch_compile || graph_[id].call == nullptr) return {};
  std::vector<Condition> conditions = WrapperConditionsOf(id);
  std::ranges::copy(TypingOf(id).conditions, std::back_inserter(conditions));
  return conditions;
}

bool Rewriter::CanAssert(absl::Span<const Condition> conditions) {
  return std::ranges::all_of(conditions, [this](const Condition& condition) {
    const InputSymbols& symbols = facts().input_symbols();
    return symbols.CanCompute(condition.left) && symbols.CanCompute(condition.right);
  });
}

bool Rewriter::CanRemoveUnused(NodeId id) {
  if (!IsRemovable(graph_, id)) return false;
  if (context_.backend().host.is_torch_compile || graph_[id].call == nullptr) return true;
  // A rule that gave up has not said all that the call needs.
  const auto is_symbolic = [this](ValueId operand) {
    return !std::ranges::all_of(graph_.type(operand).shape, &Size::is_constant);
  };
  if (graph_[id].has_recorded_types && !TypingOf(id).undecided.empty() &&
      std::ranges::any_of(graph_.operands(id), is_symbolic))
    return false;
  return CanAssert(ConditionsOf(id));
}

void Rewriter::Remove(NodeId node) {
  if (!CanAssert(ConditionsOf(node))) GiveUp("it checks a size that is known only at run time");
  retired_.push_back(node);
}

void Rewriter::Assert(const Condition& condition, NodeId needer) {
  if (!unit_.asserted.insert(condition).second) return;
  const auto [op, sign] = kComparisons[static_cast<size_t>(condition.relation)];
  const std::string message =
      fmt::format("{} at {} needs {} {} {}", OpName(graph_, needer), blame().Where(needer),
                  condition.left, sign, condition.right);
  InsertBefore(needer);
  Emit("_assert_scalar", {Emit(op, {condition.left, condition.right}), message});
}

void Rewriter::AssertLostConditions(const std::vector<NodeId>& dead) {
  std::vector<std::pair<Condition, NodeId>> lost;
  for (const NodeId node : std::views::reverse(dead)) {
    if (IsStaged(node)) continue;
    for (const Condition& condition : ConditionsOf(node)) lost.emplace_back(condition, node);
  }
  if (lost.empty()) return;
  absl::flat_hash_set<Condition> still_checked;
  for (const NodeId node : staged_) {
    if (prospects_[node].is_dead) continue;
    for (const Condition& condition : ConditionsOf(node)) still_checked.insert(condition);
  }
  for (const auto& [condition, node] : lost) {
    if (!still_checked.contains(condition)) Assert(condition, node);
  }
}

}  // namespace graphopt
