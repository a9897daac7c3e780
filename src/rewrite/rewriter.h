// The one door for changing a graph.
//
// A rule stages new nodes and replacements, and names the other calls that it relies on. The
// rewriter checks types, strides, aliasing, writes and modes (legality.cc), and then all of it is
// committed or discarded. A commit redirects uses, removes what died, updates the analyses, and
// records provenance, so a rule cannot forget any of these.
//
// As a Builder, its Refs are the graph's ValueIds.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "analysis/node_call.h"
#include "rewrite/blame.h"
#include "rewrite/pass.h"

namespace graphopt {

inline Arg ToArg(ValueId value) { return Ref{value.index}; }
inline ValueId ToValue(const Arg& arg) { return {arg.get<Ref>().index}; }

// A refusal with its own remark code. Any other Error in a rule is reported as "not-provable".
struct Declined : Undecided {
  Declined(const Reason& reason, const std::string& message)
      : Undecided(message), code(reason.code) {}
  std::string_view code;
};

// The calls that a rewrite removes, and those that it adds.
struct CostChange {
  Cost removed, added;
  bool pays() const { return added.seconds < removed.seconds * (1 - 1e-9); }
  std::string ToString() const;
};

// The refusal for Policy::kNever.
Outcome TunedOff();

class Rewriter final : public Builder {
 public:
  Rewriter(PassContext& context, Unit& unit);

  PassContext& context() { return context_; }
  const Graph& graph() const { return graph_; }
  Facts& facts() { return unit_.facts; }
  Blame blame() { return {context_.module(), unit_}; }
  const Type& type(Ref ref) const override { return graph_.type({ref.index}); }

  // Visits each node in order with its types up to date, and the nodes that a commit adds right
  // after it. A pass that changes strides must do so inside a sweep.
  void Sweep(const std::function<void(NodeId)>& visit);
  // Runs `rule` at `root`, then commits if it applied and otherwise discards; either way it is
  // reported. Returns whether it applied.
  bool Try(const Pass& pass, NodeId root, const std::function<Outcome()>& rule);
  // Runs `rule`, and turns a failure into a refusal. The caller commits or discards.
  static Outcome Attempt(const std::function<Outcome()>& rule);
  // Within `Try`, for a rule that may replace more than its root. If the new nodes cannot stand at
  // the root, between what they read and what reads them, it runs the rule again where they can.
  Outcome PlaceBetweenUses(NodeId root, const std::function<Outcome()>& rule);

  // New nodes go before `anchor`, and take the mode and location of `like`.
  void InsertBefore(NodeId anchor, NodeId like);
  void InsertBefore(NodeId anchor) { InsertBefore(anchor, anchor); }
  using Builder::Emit;
  Arg Emit(const Op& op, Args args) override;
  // For a call whose type cannot be inferred, as with an operand of unknown type. Takes all `args`.
  Arg EmitWithType(const Op& op, Args args, const Type& result);
  // For a pure op that the table lacks. The Refs in `syntax` are this builder's.
  Arg EmitUnknown(Syntax syntax, const Results& results, bool returns_tuple);

  // The call of `node`, known or not and perhaps of another graph, on operands of the same types.
  NodeId Repeat(const Graph& home, NodeId node, const Values& operands);

  bool IsStaged(NodeId node) const { return !staged_.empty() && node >= staged_.front(); }

  // A known node's arguments in this builder's terms, with staged replacements applied.
  Args ArgumentsOf(NodeId node);
  ValueId Current(ValueId value) { return current_[value] ? current_[value] : value; }

  // Says that the new nodes do the work of `node` too. The rewrite is declined if that could give
  // anything else at its root.
  void RelyOn(NodeId node) { relied_on_.push_back(node); }
  // Whether `node` would give the same in the place of `other`, and if not, why.
  bool CanMove(NodeId node, NodeId other) { return FindObstacle(node, other).reason == nullptr; }
  std::optional<Outcome> WhyNotMove(NodeId node, NodeId other);

  // The two must be equal in value. Declines unless they have the same type. Where new strides or
  // new aliasing would show, it adds a copy, or declines.
  void Replace(ValueId old_value, const Arg& new_value);
  // These two are for a rule that has itself shown that the aliasing is right. The first adds a
  // copy where new strides would show, and the second declines.
  void ReplaceWithFresh(ValueId old_value, const Arg& new_value);
  void ReplaceUses(ValueId old_value, const Arg& new_value);
  // Replaces each of the node's results, and removes it even if it has effects.
  void ReplaceNode(NodeId node, const Arg& results);
  // Replaces a known node with one of its op's expansions.
  void ExpandNode(NodeId node, const Expansion& expansion);
  // For a pass that removes writes, which may have hidden that a tensor gains a gradient. From now
  // on a replacement may require one where the old value did not.
  void RevealGradients() { reveals_gradients_ = true; }
  // Lets existing values that replace others descend from those too.
  void MergeOrigins() { merges_origins_ = true; }
  // Says that the last values to be replaced are, in order, the slices of one new value.
  void ReplacesSlices(size_t count);
  // The same for a new concat, whose operands descend from these.
  void ConcatenatesSlices(std::vector<OriginId> slices) { slices_ = std::move(slices); }
  // Lets a staged value descend from the one that it replaces, and not from all that are replaced.
  // `Replace` does this itself.
  void StandsFor(ValueId old_value, ValueId new_value) {
    counterparts_.push_back({old_value, new_value});
  }
  // Lets the staged nodes descend from a node that stays, perhaps in another graph.
  void Credit(OriginId origin) { credited_.push_back(origin); }
  // Lets the node of a staged value descend from that one alone, which it repeats.
  void CreditAlone(ValueId value, OriginId origin) {
    repeats_.emplace_back(graph_.producer(value), origin);
  }
  // Removes a node that nothing uses, whatever its effects.
  // What it checks of symbolic sizes is then asserted.
  void Remove(NodeId node);
  // Whether the node may go once nothing uses it.
  bool CanRemoveUnused(NodeId id);
  // Spells a known node as its op's overload, with canonical arguments. Takes effect at once.
  bool Respell(NodeId node);

  // What committing now would change.
  CostChange Estimate();
  // The refusal, if the rewrite would not pay and cost matters.
  std::optional<Outcome> RefuseIfUnprofitable();

  void Commit(const Cause& cause);
  void Discard() { RollBack({}); }
  // Discards only what was staged since a checkpoint.
  struct Checkpoint {
    size_t staged = 0, retired = 0, replacements = 0, counterparts = 0;
  };
  Checkpoint checkpoint() const {
    return {staged_.size(), retired_.size(), replacements_.size(), counterparts_.size()};
  }
  void RollBack(const Checkpoint& checkpoint);
  void Reorder(absl::Span<const NodeId> order);

  // For rewrites that change a graph's signature. The placeholder is staged like any node.
  // A kept value survives the commit without a use, which SetOperands then gives it.
  ValueId AddInput(const Type& type, NodeId anchor);
  ValueId AddConstant(const Type& type, Args elements);
  void Keep(ValueId value) { kept_.push_back(value); }
  void SetOperands(NodeId node, absl::Span<const ValueId> operands);

 private:
  struct Replacement {
    ValueId old_value, new_value;
  };

  // What a commit would do to a node. Valid only in the forecast that wrote it.
  struct Prospect {
    uint32_t forecast = 0;
    int32_t gained_uses = 0;
    bool is_retired = false, is_dead = false;
  };

  struct Obstacle {
    const Reason* reason = nullptr;
    ValueId written;  // None for a barrier or a mode.
  };

  // The staged nodes must come after the first and before the second. Either may be none.
  struct Window {
    NodeId last_operand, first_user;
  };

  Window FindWindow();
  Obstacle FindObstacle(NodeId node, NodeId other);
  std::optional<Outcome> CheckReliance(NodeId root);
  Arg AsOwnTensor(ValueId old_value, const Arg& new_value);
  bool IsWholeNewBuffer(ValueId value);
  bool IsFresh(ValueId new_value);
  Values Canonicalize(Call& call);
  Arg CopyLike(const Arg& value, const Type& like);
  bool ChangesVisibleStrides(ValueId old_value, const Arg& new_value);
  NodeId Stage(Node node, const Values& operands, const Types& results, NodeId anchor);
  std::vector<NodeId> FindDead();
  const Typing& TypingOf(NodeId id);
  std::vector<Condition> WrapperConditionsOf(NodeId id);
  std::vector<Condition> ConditionsOf(NodeId id);
  bool CanAssert(absl::Span<const Condition> conditions);
  void Assert(const Condition& condition, NodeId needer);
  void AssertLostConditions(const std::vector<NodeId>& dead);

  void RecordOrigins(const Cause* cause, const std::vector<NodeId>& dead);
  std::vector<OriginId> ConsumedOrigins(const std::vector<NodeId>& dead);
  void InheritLabel(const Cause* cause, const Replacement& replacement);
  OriginId Derive(const Cause* cause, absl::Span<const OriginId> consumed, uint32_t slices = 0);
  void MarkUsersStale(ValueId value);
  void Refresh(NodeId node);
  void ReviewRecordedTypes(NodeId node);
  void Forget(const Checkpoint& checkpoint);

  PassContext& context_;
  Unit& unit_;
  Graph& graph_;
  Pool& pool_;

  NodeId anchor_;
  Node template_;
  std::vector<NodeId> staged_;
  std::vector<NodeId> retired_, relied_on_;
  std::vector<ValueId> kept_;
  std::vector<Replacement> replacements_;
  SideTable<ValueId, ValueId> current_;
  SideTable<ValueId, ValueId> claimants_;  // For new storage, the old value that it stands for.
  // Staged values that stand for one old value alone, such as a sibling's slice and its copy.
  std::vector<Replacement> counterparts_;
  std::vector<OriginId> credited_, slices_;
  std::vector<std::pair<NodeId, OriginId>> repeats_;
  NodeId respelled_;
  bool merges_origins_ = false, reveals_gradients_ = false;

  SideTable<NodeId, Prospect> prospects_;
  uint32_t forecast_ = 0;
  struct Price {
    uint32_t commits = 0;  // Valid until the next, which may change types.
    Cost cost;
  };
  SideTable<NodeId, Price> prices_;
  uint32_t commits_ = 0;

  std::vector<NodeId> unvisited_;
  SideTable<NodeId, bool> is_stale_;
  bool has_stale_behind_ = false;  // Of where the sweep is.
};

// A pass body that tries `rules` on each call of each graph, until one applies.
using Rule = std::function<Outcome(Rewriter&, NodeId)>;
std::function<void(PassContext&)> ForEachCall(std::vector<Rule> rules);

}  // namespace graphopt
