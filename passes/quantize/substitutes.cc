#include "passes/quantize/substitutes.h"

#include <algorithm>

namespace graphopt {
namespace {

// Enough for a cast and a view on either side of a difference.
constexpr size_t kMaxNodes = 12;

}  // namespace

Substitutes::Substitutes(PairEditor& editor, Tolerance& tolerance)
    : editor_(editor), tolerance_(tolerance), backward_(editor.backward().graph()) {
  for (const Link& link : editor.Links()) {
    if (!editor.MayChange(link)) senders_[link.received] = link.sent;
  }
}

ValueId Substitutes::For(ValueId received) const {
  ValueId value = received;
  for (size_t step = 0; step < kMaxNodes && backward_.has_one_use(value); ++step) {
    const NodeId user = backward_[*backward_.uses(value).begin()].user;
    if (backward_[user].call == nullptr || backward_.num_results(user) != 1) break;
    value = backward_.result(user);
    if (backward_.type(value).numel() != backward_.type(received).numel()) break;
    if (!backward_[user].call->op->is(Trait::kRoundsBetter) || tolerance_.IsOnCurve(value))
      continue;
    return tolerance_.ExactUse(value) || Recipe(value).empty() ? ValueId() : value;
  }
  return {};
}

std::vector<NodeId> Substitutes::Recipe(ValueId value) const {
  std::vector<NodeId> nodes = {backward_.producer(value)};
  for (size_t i = 0; i < nodes.size(); ++i) {
    const NodeId id = nodes[i];
    if (backward_.is_erased(id) || nodes.size() > kMaxNodes) return {};
    if (senders_.contains(backward_.result(id))) continue;
    const Node& node = backward_[id];
    if (node.call == nullptr || node.returns_tuple || !IsRemovable(backward_, id) ||
        !(node.call->op->is(Trait::kPointwise) || ViewedOperand(backward_, id))) {
      return {};
    }
    for (const ValueId operand : backward_.operands(id))
      nodes.push_back(backward_.producer(operand));
  }
  return nodes;
}

Arg Substitutes::ComputeInForward(ValueId substitute, ValueId sent) {
  const std::vector<NodeId> recipe = Recipe(substitute);
  if (recipe.empty()) GiveUp("what its substitute is made of is no longer saved");
  Rewriter& forward = editor_.forward();
  NodeId anchor = editor_.AfterLastUse(sent);
  for (const NodeId id : recipe) {
    const auto sender = senders_.find(backward_.result(id));
    if (sender == senders_.end()) continue;
    const NodeId maker = forward.graph().producer(sender->second);
    if (!forward.graph().Precedes(maker, anchor)) anchor = forward.graph().next(maker);
  }
  forward.InsertBefore(anchor, forward.graph().producer(sent));

  absl::flat_hash_map<ValueId, Arg> in_forward;
  for (const NodeId id : std::views::reverse(recipe)) {
    const ValueId value = backward_.result(id);
    if (const auto sender = senders_.find(value); sender != senders_.end()) {
      in_forward[value] = ToArg(sender->second);
      continue;
    }
    Args args = backward_[id].call->args;
    for (Arg& arg : args)
      arg.ReplaceRefs([&](Ref ref) { return in_forward.at(backward_.operand(id, ref.index)); });
    in_forward[value] = forward.Emit(*backward_[id].call->op, std::move(args));
  }
  return in_forward.at(substitute);
}

}  // namespace graphopt
