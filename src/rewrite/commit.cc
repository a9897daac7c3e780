// The rewriter's second half: what a staged rewrite would do, and doing it.
#include <algorithm>

#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// Remembering prices takes a table as long as the graph, which a small rewrite would not repay.
constexpr size_t kMinRemembered = 64;

}  // namespace

// The nodes, old or staged, that a commit would leave unused: users before their producers.
std::vector<NodeId> Rewriter::FindDead() {
  ++forecast_;
  const auto prospect_of = [this](NodeId node) -> Prospect& {
    Prospect& prospect = prospects_[node];
    if (prospect.forecast != forecast_) prospect = {.forecast = forecast_};
    return prospect;
  };
  std::vector<NodeId> suspects = staged_;
  for (const auto& [old_value, new_value] : replacements_) {
    int32_t uses = 0;
    for ([[maybe_unused]] const Graph::UseId use : graph_.uses(old_value)) ++uses;
    prospect_of(graph_.producer(old_value)).gained_uses -= uses;
    prospect_of(graph_.producer(new_value)).gained_uses += uses;
    suspects.push_back(graph_.producer(old_value));
  }
  for (const ValueId value : kept_) ++prospect_of(graph_.producer(value)).gained_uses;
  for (const NodeId node : retired_) {
    prospect_of(node).is_retired = true;
    suspects.push_back(node);
  }

  std::vector<NodeId> dead;
  while (!suspects.empty()) {
    const NodeId node = suspects.back();
    suspects.pop_back();
    Prospect& prospect = prospect_of(node);
    if (prospect.is_dead || int64_t{graph_.num_uses(node)} + prospect.gained_uses > 0) continue;
    if (!prospect.is_retired &&
        !(IsStaged(node) ? IsRemovable(graph_, node) : CanRemoveUnused(node)))
      continue;
    prospect.is_dead = true;
    dead.push_back(node);
    for (const ValueId operand : graph_.operands(node)) {
      const NodeId producer = graph_.producer(Current(operand));
      if (!graph_[producer].is_call() && !IsRemovable(graph_, producer)) continue;
      --prospect_of(producer).gained_uses;
      suspects.push_back(producer);
    }
  }
  return dead;
}

CostChange Rewriter::Estimate() {
  const Backend& backend = context_.backend();
  CostChange change;
  const auto price_of = [&](NodeId node) {
    return backend.IsFree(graph_, facts(), node) ? Cost() : backend.Price(graph_, node);
  };
  // A batch is priced again and again as it grows.
  const auto cost_of = [&](NodeId node) {
    if (replacements_.size() < kMinRemembered) return price_of(node);
    Price& price = prices_[node];
    if (std::exchange(price.commits, commits_ + 1) != commits_ + 1) price.cost = price_of(node);
    return price.cost;
  };
  for (const NodeId node : FindDead()) {
    if (!IsStaged(node)) change.removed += cost_of(node);
  }
  // A new node looks constant until it takes the place of one whose result is returned or written.
  const auto will_not_fold = [&](const Replacement& each) {
    const auto& [old_value, new_value] = each;
    Storage& storage = facts().storage();
    return backend.Folds(facts(), graph_.producer(new_value)) &&
           (storage.Escapes(old_value) || storage.IsWritten(old_value));
  };
  const bool pays_in_full =
      backend.host.folds_constants && std::ranges::any_of(replacements_, will_not_fold);
  for (const NodeId node : staged_) {
    if (prospects_[node].is_dead) continue;
    change.added += pays_in_full ? backend.Price(graph_, node) : cost_of(node);
  }

  for (const auto& [old_value, new_value] : replacements_) {
    const Type &was = graph_.type(old_value), &now = graph_.type(new_value);
    if (&was == &now || !was.is_tensor()) continue;
    for (const Graph::UseId use : graph_.uses(old_value)) {
      const NodeId user = graph_[use].user;
      if (prospects_[user].forecast == forecast_ && prospects_[user].is_dead) continue;
      const Cost extra = backend.PriceStridedRead(graph_, user, now);
      if (extra.seconds > 0 && was.is_contiguous()) change.added += extra;
    }
  }
  return change;
}

void Rewriter::Commit(const Cause& cause) {
  ++unit_.edits;
  ++commits_;
  const Cause* rule = context_.module().keeps_history ? pool_.Intern(cause) : nullptr;
  if (const NodeId node = std::exchange(respelled_, {})) {
    graph_[node].label.origin = Derive(rule, {graph_[node].label.origin});
  }
  if (staged_.empty() && replacements_.empty() && retired_.empty()) return credited_.clear();
  const std::vector<NodeId> dead = FindDead();
  AssertLostConditions(dead);
  RecordOrigins(rule, dead);
  for (const Replacement& replacement : replacements_) {
    const auto [old_value, new_value] = replacement;
    InheritLabel(rule, replacement);
    if (&graph_.type(old_value) != &graph_.type(new_value)) MarkUsersStale(old_value);
    graph_.ReplaceUses(old_value, new_value);
    facts().OnReplace(old_value, new_value);
  }
  for (const NodeId node : dead) graph_.Erase(node);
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
  const auto truncate = [](auto& all, size_t size) { all.erase(all.begin() + size, all.end()); };
  truncate(staged_, checkpoint.staged);
  truncate(retired_, checkpoint.retired);
  truncate(replacements_, checkpoint.replacements);
  truncate(counterparts_, checkpoint.counterparts);
  kept_.clear();
  relied_on_.clear();
  credited_.clear();
  repeats_.clear();
  slices_.clear();
  merges_origins_ = false;
}

void Rewriter::MarkUsersStale(ValueId value) {
  for (const Graph::UseId use : graph_.uses(value)) is_stale_[graph_[use].user] = true;
}

// A recorded type stands, but for a gradient that its operands were not known to have, and for the
// strides of axes of length one, which a reader of the graph would infer afresh.
void Rewriter::ReviewRecordedTypes(NodeId id) {
  const Typing& typing = TypingOf(id);
  for (uint32_t i = 0; i < std::min<size_t>(typing.results.size(), graph_.num_results(id)); ++i) {
    const ValueId result = graph_.result(id, i);
    const Type& inferred = *typing.results[i];
    Type type = graph_.type(result);
    type.requires_grad |= reveals_gradients_ && inferred.requires_grad;
    if (SameButForStrides(type, inferred) && SameStrides(type, inferred))
      type.strides = inferred.strides;
    if (type == graph_.type(result)) continue;
    graph_.set_type(result, pool_.Intern(type));
    MarkUsersStale(result);
  }
}

// New strides that nobody can see still flow on through the ops that propagate them.
void Rewriter::Refresh(NodeId id) {
  if (!std::exchange(is_stale_[id], false) || graph_.is_erased(id)) return;
  Node& node = graph_[id];
  if (node.call == nullptr) return;
  const Typing& typing = TypingOf(id);
  const bool is_unreliable = node.has_recorded_types;
  // The stride of an axis of length one addresses nothing, so rewrites change it freely. Yet it can
  // tip an op's choice of layout, and where that would show, a copy restores the old one.
  const auto shows = [&](ValueId result) {
    const Type &was = graph_.type(result), &now = *typing.results[graph_.result_index(result)];
    return (!is_unreliable || SameButForStrides(was, now)) && !SameStrides(was, now) &&
           facts().visible_strides()[result];
  };
  if (typing.undecided.empty() && typing.results.size() == graph_.num_results(id) &&
      std::ranges::any_of(graph_.results(id), shows)) {
    InsertBefore(id);
    uint32_t index = 0;
    Emit(*node.call->op, ArgumentsOf(id)).ForEachLeaf([&](const Arg& result) {
      ReplaceWithFresh(graph_.result(id, index++), result);
    });
    const bool may_hide_gradient =
        graph_[id].mode.grad && !graph_.type(graph_.result(id)).requires_grad;
    for (const NodeId made : staged_)
      graph_[made].has_recorded_types |= is_unreliable && (made == staged_[0] || may_hide_gradient);
    retired_.push_back(id);
    return Commit({context_.pass().name, "keep-strides"});
  }
  if (is_unreliable) return ReviewRecordedTypes(id);
  node.has_recorded_types = !typing.undecided.empty();
  for (uint32_t i = 0; i < typing.results.size(); ++i) {
    const ValueId result = graph_.result(id, i);
    if (typing.results[i] == &graph_.type(result)) continue;
    graph_.set_type(result, typing.results[i]);
    MarkUsersStale(result);
  }
}

}  // namespace graphopt
