// The rewriter's second half: what a staged rewrite would do, and doing it.
#include <algorithm>

#include "pass/rewriter.h"

namespace graphopt {

// The nodes, old or staged, that a commit would leave unused: users before their producers.
std::vector<NodeId> Rewriter::FindDoomed() {
  ++forecast_;
  const auto fate_of = [this](NodeId node) -> Fate& {
    Fate& fate = fates_[node];
    if (fate.forecast != forecast_) fate = {.forecast = forecast_};
    return fate;
  };
  std::vector<NodeId> suspects = staged_;
  for (const auto& [old_value, new_value] : replacements_) {
    int32_t uses = 0;
    for ([[maybe_unused]] const Graph::UseId use : graph_.uses(old_value)) ++uses;
    fate_of(graph_.producer(old_value)).gained_uses -= uses;
    fate_of(graph_.producer(new_value)).gained_uses += uses;
    suspects.push_back(graph_.producer(old_value));
  }
  for (const ValueId value : kept_) ++fate_of(graph_.producer(value)).gained_uses;
  for (const NodeId node : retired_) {
    fate_of(node).is_retired = true;
    suspects.push_back(node);
  }

  std::vector<NodeId> doomed;
  while (!suspects.empty()) {
    const NodeId node = suspects.back();
    suspects.pop_back();
    Fate& fate = fate_of(node);
    if (fate.is_doomed || int64_t{graph_.num_uses(node)} + fate.gained_uses > 0) continue;
    if (!fate.is_retired && !IsRemovable(graph_, node)) continue;
    fate.is_doomed = true;
    doomed.push_back(node);
    for (const ValueId operand : graph_.operands(node)) {
      const NodeId producer = graph_.producer(Current(operand));
      if (!graph_[producer].is_call() && !IsRemovable(graph_, producer)) continue;
      --fate_of(producer).gained_uses;
      suspects.push_back(producer);
    }
  }
  return doomed;
}

Trade Rewriter::Estimate() {
  Trade trade;
  for (const NodeId node : FindDoomed()) {
    if (!IsStaged(node)) trade.removed += EstimateCost(graph_, node, context_.target());
  }
  for (const NodeId node : staged_) {
    if (!fates_[node].is_doomed) trade.added += EstimateCost(graph_, node, context_.target());
  }
  return trade;
}

void Rewriter::Commit(std::string_view rule) {
  ++unit_.edits;
  if (staged_.empty() && replacements_.empty() && retired_.empty()) return;
  const std::vector<NodeId> doomed = FindDoomed();
  RecordOrigins(rule, doomed);
  for (const Replacement& replacement : replacements_) {
    const auto [old_value, new_value] = replacement;
    InheritLabel(rule, replacement);
    if (&graph_.type(old_value) != &graph_.type(new_value)) MarkUsersStale(old_value);
    graph_.ReplaceUses(old_value, new_value);
    facts().OnReplace(old_value, new_value);
  }
  for (const NodeId node : doomed) graph_.Erase(node);
  for (const NodeId node : std::views::reverse(staged_)) {
    if (!graph_.is_erased(node)) facts().OnCommit(node);
  }
  unvisited_.insert(unvisited_.end(), staged_.begin(), staged_.end());
  Forget({});
}

void Rewriter::RollBack(const Checkpoint& checkpoint) {
  for (size_t i = staged_.size(); i-- > checkpoint.staged;) graph_.Erase(staged_[i]);
  Forget(checkpoint);
}

void Rewriter::Forget(const Checkpoint& checkpoint) {
  for (size_t i = checkpoint.replacements; i < replacements_.size(); ++i) {
    current_[replacements_[i].old_value] = {};
  }
  staged_.resize(checkpoint.staged);
  retired_.resize(checkpoint.retired);
  replacements_.resize(checkpoint.replacements);
  stand_ins_.resize(checkpoint.stand_ins);
  kept_.clear();
  credited_.clear();
  merges_origins_ = false;
}

// New nodes descend from what they replace, and from the nodes that they absorb.
void Rewriter::RecordOrigins(std::string_view rule, const std::vector<NodeId>& doomed) {
  if (staged_.empty()) return;
  std::vector<OriginId> consumed = credited_;
  for (const Replacement& each : replacements_) {
    consumed.push_back(graph_[graph_.producer(each.old_value)].label.origin);
  }
  for (const NodeId node : retired_) consumed.push_back(graph_[node].label.origin);
  for (const NodeId node : doomed) {
    if (IsStaged(node)) continue;
    const OriginId origin = graph_[node].label.origin;
    // Plumbing from an earlier rewrite, whose origin lives on in its operand.
    if (graph_.num_operands(node) > 0 && graph_.label(graph_.operand(node, 0)).origin == origin)
      continue;
    consumed.push_back(origin);
    for (const ValueId result : graph_.results(node)) {
      if (Current(result) == result) consumed.push_back(graph_.label(result).origin);
    }
  }
  std::ranges::sort(consumed);
  consumed.erase(std::ranges::unique(consumed).begin(), consumed.end());

  const OriginId origin = pool_.origins.Derive(rule, consumed);
  for (const NodeId node : staged_) {
    graph_[node].label.origin = origin;
    for (const ValueId result : graph_.results(node)) graph_.label(result).origin = origin;
  }

  // A slice of a batched op descends from its own sibling alone.
  if (replacements_.size() > 1) {
    std::pair<ValueId, OriginId> last;
    for (const auto& [old_value, new_value] : stand_ins_) {
      if (!IsStaged(graph_.producer(new_value))) continue;
      if (last.first != old_value) {
        last = {old_value, pool_.origins.Derive(rule, {graph_.label(old_value).origin})};
      }
      graph_.label(new_value).origin = last.second;
      graph_.label(new_value).location = graph_.label(old_value).location;
    }
  }
}

// A new value takes the name and metadata of the one that it replaces.
void Rewriter::InheritLabel(std::string_view rule, const Replacement& replacement) {
  const auto [old_value, new_value] = replacement;
  const NodeId old_node = graph_.producer(old_value), new_node = graph_.producer(new_value);
  const auto inherit = [&](Label& from, Label& to) {
    if (merges_origins_ && !IsStaged(new_node)) {
      to.origin = pool_.origins.Derive(rule, {to.origin, from.origin});
    }
    if (!IsStaged(new_node) || !to.name.empty()) return;
    to = {std::exchange(from.name, {}), from.meta, from.location ? from.location : to.location,
          to.origin};
  };
  inherit(graph_.label(old_value), graph_.label(new_value));
  if (!graph_[old_node].returns_tuple) return;
  if (IsStaged(new_node)) {
    Label& label = graph_.label(new_value);
    const OriginId picked = graph_.label(old_value).origin;
    label.origin = pool_.origins.Derive(rule, {picked, graph_[old_node].label.origin});
  }
  const bool is_whole = graph_[new_node].returns_tuple && graph_.result_index(old_value) == 0 &&
                        graph_.num_results(new_node) == graph_.num_results(old_node);
  if (is_whole) inherit(graph_[old_node].label, graph_[new_node].label);
}

void Rewriter::MarkUsersStale(ValueId value) {
  for (const Graph::UseId use : graph_.uses(value)) is_stale_[graph_[use].user] = true;
}

// New strides that nobody can see still flow on through the ops that propagate them.
void Rewriter::Refresh(NodeId id) {
  if (!std::exchange(is_stale_[id], false) || graph_.is_erased(id)) return;
  Node& node = graph_[id];
  if (node.call == nullptr || node.has_recorded_types) return;
  const Typing& typing =
      context_.typer().Infer(node.call, node.mode, TypesOf(graph_, graph_.operands(id)));
  node.has_recorded_types = !typing.undecided.empty();
  // The stride of an axis of length one addresses nothing, so rewrites change it freely. Yet it can
  // tip an op's choice of layout, and where that would show, a copy restores the old one.
  const auto shows = [&](ValueId result) {
    return !SameStrides(graph_.type(result), *typing.results[graph_.result_index(result)]) &&
           facts().visible_strides()[result];
  };
  if (!node.has_recorded_types && std::ranges::any_of(graph_.results(id), shows)) {
    InsertBefore(id);
    uint32_t index = 0;
    Emit(*node.call->op, ArgumentsOf(id)).ForEachLeaf([&](const Arg& result) {
      ReplaceWithFresh(graph_.result(id, index++), result);
    });
    Remove(id);
    return Commit("keep-strides");
  }
  for (uint32_t i = 0; i < typing.results.size(); ++i) {
    const ValueId result = graph_.result(id, i);
    if (typing.results[i] == &graph_.type(result)) continue;
    graph_.set_type(result, typing.results[i]);
    MarkUsersStale(result);
  }
}

}  // namespace graphopt
