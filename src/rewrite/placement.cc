// Where the new nodes of a rewrite with several results can stand.
#include "rewrite/rewriter.h"

namespace graphopt {

Rewriter::Window Rewriter::FindWindow() {
  Window window;
  const auto reads = [&](ValueId value) {
    const NodeId producer = graph_.producer(value);
    if (!IsStaged(producer) &&
        (!window.last_operand || graph_.Precedes(window.last_operand, producer)))
      window.last_operand = producer;
  };
  FindDead();
  for (const NodeId node : staged_) std::ranges::for_each(graph_.operands(node), reads);
  for (const auto& [old_value, new_value] : replacements_) {
    reads(new_value);
    for (const Graph::UseId use : graph_.uses(old_value)) {
      const NodeId user = graph_[use].user;
      const bool dies = prospects_[user].forecast == forecast_ && prospects_[user].is_dead;
      if (!dies && !IsStaged(user) &&
          (!window.first_user || graph_.Precedes(user, window.first_user)))
        window.first_user = user;
    }
  }
  return window;
}

Outcome Rewriter::PlaceBetweenUses(NodeId root, const std::function<Outcome()>& rule) {
  NodeId anchor = root;
  for (bool has_moved = false;; has_moved = true) {
    Outcome outcome = rule();
    if (!outcome.applied) return outcome;
    const auto [last_operand, first_user] = FindWindow();
    const bool is_early = last_operand && !graph_.Precedes(last_operand, anchor);
    const bool is_late = first_user && graph_.Precedes(first_user, anchor);
    if (!is_early && !is_late) {
      if (!has_moved) return outcome;
      has_stale_behind_ = true;
      RelyOn(root);
      return CheckReliance(anchor).value_or(std::move(outcome));
    }
    if (has_moved) return Missed(kResultsApart, "the rule reads other values at each attempt");
    if (last_operand && first_user && !graph_.Precedes(last_operand, first_user)) {
      return Missed(kResultsApart, "{} uses one result before {} has given an operand",
                    blame().Call(first_user), blame().Call(last_operand));
    }
    Discard();
    anchor = is_late ? first_user : graph_.next(last_operand);
    InsertBefore(anchor, root);
  }
}

}  // namespace graphopt
