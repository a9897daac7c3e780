#include "passes/batch/signature.h"

#include <absl/container/flat_hash_map.h>

#include "analysis/node_call.h"
#include "ops/entries/common/siblings.h"
#include "passes/batch/refusals.h"
#include "passes/batch/restrictions.h"
#include "rewrite/blame.h"

namespace graphopt {
namespace {

struct Key {
  const Call* call;
  Mode mode;
  Types types;    // Of the tensor operands, without their strides.
  Values others;  // Operands that are no tensors cannot be stacked, so they must be the same.
  std::vector<std::string_view> surroundings;

  bool operator==(const Key&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Key& key) {
    return H::combine(std::move(state), key.call, key.mode, key.types, key.others,
                      key.surroundings);
  }
};

class Classifier {
 public:
  Classifier(PassContext& context, Unit& unit, Round round, const Selector& selector)
      : context_(context),
        graph_(unit.graph),
        facts_(unit.facts),
        blame_(context.module(), unit),
        round_(round),
        selector_(selector) {}

  Signatures Classify() && {
    const std::optional<Backward>& backward = context_.module().backward;
    if (backward && &graph_ == &backward->graph && !context_.backend().host.is_torch_compile)
      TraceTangents(backward->tangents);
    for (const NodeId id : graph_.nodes()) {
      if (!IsCandidate(id)) continue;
      const auto [entry, is_new] = indices_.try_emplace(KeyOf(id), look_alikes_.size());
      if (is_new) look_alikes_.emplace_back();
      look_alikes_[entry->second].push_back(id);
    }
    for (const auto& nodes : look_alikes_) {
      if (nodes.size() > 1) Separate(nodes);
    }
    return std::move(signatures_);
  }

 private:
  // A host drops what follows from the tangents of unused results alone, so calls that follow from
  // different tangents must stay apart.
  void TraceTangents(absl::Span<const NodeId> tangents) {
    uint32_t count = 0;
    for (const NodeId tangent : tangents) {
      if (tangent) tangents_[tangent] = ++count;
    }
    if (count < 2) return;
    absl::flat_hash_map<std::pair<uint32_t, uint32_t>, uint32_t> unions;
    for (const NodeId id : graph_.nodes()) {
      for (const ValueId operand : graph_.operands(id)) {
        const uint32_t own = tangents_[id], other = tangents_[graph_.producer(operand)];
        if (other == 0 || other == own) continue;
        tangents_[id] =
            own == 0 ? other
                     : unions.try_emplace({std::min(own, other), std::max(own, other)}, ++count)
                           .first->second;
      }
    }
  }

  bool HasRule(NodeId id) const {
    const Op& op = *graph_[id].call->op;
    return op.batch_rule && (!op.batch_condition || op.batch_condition(NodeCall(graph_, id)));
  }

  // An in-place call without a rule is the business of its functional form's pass, which declines.
  const Pass* SelectionOf(NodeId id) const {
    const Op& op = *graph_[id].call->op;
    if (HasRule(id)) return selector_(op);
    return op.functional != nullptr ? selector_(*op.functional) : nullptr;
  }

  const Restrictions& RestrictionsOf(NodeId id) {
    const Pass* selection = SelectionOf(id);
    return restrictions_.try_emplace(selection, context_, *selection).first->second;
  }

  bool IsCandidate(NodeId id) const {
    if (graph_[id].call == nullptr || graph_.num_results(id) == 0) return false;
    const Op& op = *graph_[id].call->op;
    const bool is_of_round =
        round_ == Round::kWide
            ? static_cast<bool>(op.wide_rule)
            : (round_ == Round::kWrites) == (op.family == Family::kWrite && HasRule(id));
    if (!is_of_round) return false;
    // Only a rule's first result is handed out, so the others' types do not matter.
    const auto others = graph_.results(id) | std::views::drop(1);
    if (graph_[id].has_recorded_types &&
        (others.empty() || !graph_.type(graph_.result(id)).is_tensor()))
      return false;
    return SelectionOf(id) != nullptr &&
           std::ranges::none_of(others, [&](ValueId v) { return graph_.has_uses(v); });
  }

  const Type* WithoutStrides(const Type& type) {
    const Type*& plain = without_strides_[&type];
    if (plain != nullptr) return plain;
    Type contiguous = type;
    contiguous.strides = ContiguousStrides(type.shape);
    return plain = context_.module().pool->Intern(contiguous);
  }

  void AddOperand(ValueId operand, Key& key) {
    const Type& type = graph_.type(operand);
    if (type.is_tensor() && round_ != Round::kWide)
      return key.types.push_back(WithoutStrides(type));
    key.others.push_back(operand);
  }

  void AddFreeOperand(ValueId operand, std::optional<int> axis, Key& key) {
    const Type*& loose = loose_types_[{&graph_.type(operand), axis, key.call->op, key.mode}];
    if (loose != nullptr) return key.types.push_back(loose);
    Type type = graph_.type(operand);
    if (!axis) type.shape.clear();
    if (axis && type.rank() > std::max(*axis, 0)) {
      Size& length = type.shape[WrapAxis(*axis, type.rank())];
      // An odd width would cost its aligned siblings their fast kernels, so the two go apart.
      const bool is_odd =
          round_ == Round::kWide && !IsAlignedWidth(*key.call->op, key.mode, type, length);
      length = is_odd ? 1 : 0;
    }
    type.strides.clear();
    key.types.push_back(loose = context_.module().pool->Intern(type));
  }

  Key KeyOf(NodeId id) {
    Key key{graph_[id].call, graph_[id].mode};
    key.surroundings = RestrictionsOf(id).SurroundingsOf(graph_, id);
    const Op& op = *key.call->op;
    const std::vector<VaryingArgument>& varying =
        round_ == Round::kWide ? op.wide_varying : op.batch_varying;
    if (varying.empty() || !HasRule(id)) {
      for (const ValueId operand : graph_.operands(id)) AddOperand(operand, key);
      return key;
    }
    std::optional<Call> loose;
    for (size_t i = 0; i < key.call->args.size(); ++i) {
      const Arg& arg = key.call->args[i];
      const auto entry =
          std::ranges::find(varying, op.schema.parameters[i].name, &VaryingArgument::parameter);
      if (entry == varying.end()) {
        arg.ForEachRef([&](Ref ref) { AddOperand(graph_.operand(id, ref.index), key); });
      } else if (arg.is<Ref>()) {
        AddFreeOperand(graph_.operand(id, arg.get<Ref>().index), entry->axis, key);
      } else if (!entry->axis) {
        if (!loose) loose = *key.call;
        loose->args[i] = {};
      }
    }
    if (loose) key.call = context_.module().pool->Intern(*std::move(loose));
    return key;
  }

  void Refuse(absl::Span<const NodeId> nodes, const Reason& reason, size_t others,
              std::string_view message) {
    const NodeId first = nodes.front();
    Outcome refusal = NotBatched(reason.code, others, message);
    refusal.gain = GainOfBatching(context_, graph_, first, std::min(nodes.size(), others));
    context_.Report(*SelectionOf(first), graph_[first].label,
                    ForSiblings(std::move(refusal), graph_, nodes));
  }

  // Look-alikes have the same effects, but their results may be used differently.
  void Separate(absl::Span<const NodeId> nodes) {
    const size_t others = nodes.size() - 1;
    const std::string_view device = graph_.type(graph_.result(nodes.front())).device;
    if (!RestrictionsOf(nodes.front()).TakesDevice(device))
      return Refuse(nodes, kExcluded, others, fmt::format("the option devices lacks {}", device));
    const Effects effects = EffectsOf(graph_, nodes.front());
    if ((!effects.writes.empty() && !HasRule(nodes.front())) || effects.ordered ||
        effects.barrier) {
      return Refuse(nodes, kWritesInPlace, others, blame_.Effect(nodes.front()));
    }
    absl::flat_hash_map<std::pair<GradientPaths::Set, uint32_t>, uint32_t> by_paths;
    std::vector<NodeId> kept;
    for (const NodeId id : nodes) {
      const ValueId result = graph_.result(id);
      if (!effects.aliases.empty() && effects.writes.empty() && !CanBecomeCopy(id)) {
        Refuse({id}, kAliasObservable, others, WhyAlias(id));
        continue;
      }
      if (const ValueId operand = FindUntrackedWrite(id)) {
        Refuse({id}, kWritesInPlace, others, "an operand is " + blame_.Write(operand));
        continue;
      }
      const auto next = static_cast<uint32_t>(signatures_.counts.size());
      const auto [entry, is_new] =
          by_paths.try_emplace({facts_.gradient_paths()[result], tangents_[id]}, next);
      if (is_new) signatures_.counts.push_back(0);
      ++signatures_.counts[signatures_.of[id] = entry->second];
      kept.push_back(id);
    }
    for (const NodeId id : kept) {
      if (signatures_.counts[signatures_.of[id]] > 1) continue;
      signatures_.of[id] = Signatures::kNone;
      if (kept.size() == 1) continue;
      RefuseForItsPaths(id, kept[kept.front() == id ? 1 : 0], others);
    }
  }

  void RefuseForItsPaths(NodeId id, NodeId sibling, size_t others) {
    GradientPaths& paths = facts_.gradient_paths();
    const GradientPaths::Set own = paths.HiddenPart(paths[graph_.result(id)]),
                             other = paths.HiddenPart(paths[graph_.result(sibling)]);
    if (own == other) {
      return Refuse(
          {id}, kGradientPathsDiffer, others,
          "it feeds other outputs than they do, so a gradient could turn from None to zeros");
    }
    const NodeId hider = paths.HiderOf(std::max(own, other));
    if (EffectsOf(graph_, hider).barrier) {
      return Refuse({id}, kGradientPathsDiffer, others,
                    fmt::format("a gradient comes back through the unknown op {} at {}",
                                TargetOf(graph_[hider]), blame_.Where(hider)));
    }
    Refuse({id}, kWritesInPlace, others, blame_.Effect(hider));
  }

  // Autograd ignores a comparison, but not the stack before a batched one, and it refuses a part
  // of a split whose base was written.
  ValueId FindUntrackedWrite(NodeId id) {
    if (!graph_[id].mode.grad || graph_.type(graph_.result(id)).requires_grad) return {};
    for (const ValueId operand : graph_.operands(id)) {
      if (graph_.type(operand).requires_grad && facts_.storage().IsWritten(operand)) return operand;
    }
    return {};
  }

  bool CanBecomeCopy(NodeId view) {
    const bool stops_gradient =
        !graph_[view].mode.grad && graph_.type(graph_.result(view)).requires_grad;
    return !stops_gradient &&
           facts_.storage().CanShare(graph_.result(view), graph_.operand(view, 0));
  }

  std::string WhyAlias(NodeId view) {
    const ValueId result = graph_.result(view), source = graph_.operand(view, 0);
    if (facts_.storage().CanShare(result, source)) return "it is a view under no_grad";
    return fmt::format("it must share its source's storage, since {}",
                       blame_.Sharing(result, source));
  }

  PassContext& context_;
  const Graph& graph_;
  Facts& facts_;
  Blame blame_;
  Round round_;
  const Selector& selector_;
  absl::flat_hash_map<const Type*, const Type*> without_strides_;
  absl::flat_hash_map<std::tuple<const Type*, std::optional<int>, const Op*, Mode>, const Type*>
      loose_types_;
  absl::flat_hash_map<const Pass*, Restrictions> restrictions_;
  absl::flat_hash_map<Key, size_t> indices_;
  std::vector<absl::InlinedVector<NodeId, 2>> look_alikes_;
  SideTable<NodeId, uint32_t> tangents_;  // Equal ids mean equal sets of tangents.
  Signatures signatures_;
};

}  // namespace

Signatures FindSignatures(PassContext& context, Unit& unit, Round round, const Selector& selector) {
  return Classifier(context, unit, round, selector).Classify();
}

}  // namespace graphopt
