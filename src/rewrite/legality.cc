// The checks that every rule gets, built in or a plugin's: types, strides, aliasing, writes, modes.
#include "analysis/node_call.h"
#include "ops/geometry.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// A reshape that has to copy may yet be a view where a symbol is one, and so have other strides.
bool HasUncertainStrides(const Graph& graph, ValueId value) {
  const NodeId id = graph.producer(value);
  return graph[id].call != nullptr && graph[id].call->op->stride_use == StrideUse::kViewOrCopy &&
         !ViewedOperand(graph, id) &&
         std::ranges::any_of(graph.type(graph.operand(id, 0)).shape, MayVanish);
}

// Where a symbol of one leaves one channel, one pixel or a single long axis, the strides of the
// axes of length one decide whether the tensor looks channels-last.
bool MayTipLayouts(const Type& was, const Type& now) {
  if (was.rank() < 4 || was.strides == now.strides) return false;
  const auto is_long = [](const Size& size) { return SurelyLessEqual(2, size); };
  return std::any_of(was.shape.begin() + 1, was.shape.end(), MayVanish) ||
         (MayVanish(was.shape[0]) && std::ranges::count_if(was.shape, is_long) < 2);
}

}  // namespace

Rewriter::Obstacle Rewriter::FindObstacle(NodeId node, NodeId other) {
  if (graph_[node].mode != graph_[other].mode) return {&kNotProvable};
  Storage& storage = facts().storage();
  const NodeId first = graph_.Precedes(node, other) ? node : other;
  for (const ValueId operand : graph_.operands(node)) {
    if (storage.IsWrittenAfter(operand, first)) return {&kOperandWritten, operand};
  }
  if (!storage.InSameRegion(node, other)) return {&kOperandWritten};
  for (const ValueId result : graph_.results(node)) {
    if (node == first && storage.IsWrittenAfter(result, node)) return {&kResultWritten, result};
  }
  return {};
}

std::optional<Outcome> Rewriter::WhyNotMove(NodeId node, NodeId other) {
  const auto [reason, written] = FindObstacle(node, other);
  if (reason == nullptr) return std::nullopt;
  if (reason == &kNotProvable)
    return Missed(*reason, "it runs under another grad mode or autocast");
  if (graph_.Precedes(other, node)) std::swap(node, other);
  return Missed(*reason, "{} is {}", reason == &kResultWritten ? "its result" : "an operand",
                written ? blame().Write(written) : blame().Barrier(node, other));
}

std::optional<Outcome> Rewriter::CheckReliance(NodeId root) {
  for (const NodeId node : relied_on_) {
    if (node == root || IsStaged(node)) continue;
    if (std::optional<Outcome> refusal = WhyNotMove(node, root)) {
      refusal->message =
          fmt::format("it relies on the call at {}, but {}", blame().Where(node), refusal->message);
      return refusal;
    }
  }
  return std::nullopt;
}

void Rewriter::Replace(ValueId old_value, const Arg& new_value) {
  Storage& storage = facts().storage();
  const size_t staged_before = staged_.size();
  const Arg own = AsOwnTensor(old_value, new_value);
  const ValueId value = ToValue(own), root = storage.Root(value);
  const bool was_alias = !EffectsOf(graph_, graph_.producer(old_value)).aliases.empty();
  if (!graph_.type(old_value).is_tensor() || (was_alias && root == storage.Root(old_value))) {
    ReplaceUses(old_value, own);
  } else if (was_alias && !storage.CanShare(old_value, value)) {
    throw Declined(kAliasObservable, "it must share its source's storage, since " +
                                         blame().Sharing(old_value, value));
  } else if (IsFresh(value) ||
             (storage.CanShare(old_value, value) &&
              (!claimants_[root] || storage.CanShare(claimants_[root], old_value)))) {
    if (IsStaged(graph_.producer(root)) && !claimants_[root]) claimants_[root] = old_value;
    ReplaceWithFresh(old_value, own);
  } else {
    ReplaceUses(old_value, CopyLike(own, graph_.type(old_value)));
  }
  StandsFor(old_value, ToValue(new_value));
  for (size_t i = staged_before; i < staged_.size(); ++i)
    StandsFor(old_value, graph_.result(staged_[i]));
}

// Autograd restricts writes to views, so a fresh result that may be written must not become one.
Arg Rewriter::AsOwnTensor(ValueId old_value, const Arg& new_value) {
  const NodeId last = graph_.producer(ToValue(new_value));
  if (!IsStaged(last) || OpName(graph_, last) != "reshape") return new_value;
  Storage& storage = facts().storage();
  const ValueId source = graph_.operand(last, 0);
  const bool is_needed = (storage.IsWritten(old_value) || storage.Escapes(old_value)) &&
                         EffectsOf(graph_, graph_.producer(old_value)).aliases.empty();
  const bool is_possible = graph_.type(source).is_contiguous() && IsWholeNewBuffer(source);
  return is_needed && is_possible ? Emit("_unsafe_view", ArgumentsOf(last)) : new_value;
}

bool Rewriter::IsWholeNewBuffer(ValueId value) {
  const ValueId root = facts().storage().Root(value);
  return IsStaged(graph_.producer(root)) && graph_.type(root).numel() == graph_.type(value).numel();
}

// Whether it is a tensor of its own to autograd, in storage that stands for no other value yet.
bool Rewriter::IsFresh(ValueId new_value) {
  const NodeId maker = graph_.producer(new_value);
  const ValueId root = facts().storage().Root(new_value);
  return IsStaged(maker) && graph_[maker].is_call() && !claimants_[root] &&
         (root == new_value ||
          (OpName(graph_, maker) == "_unsafe_view" && IsWholeNewBuffer(new_value)));
}

void Rewriter::ReplaceUses(ValueId old_value, const Arg& new_value) {
  const ValueId value = ToValue(new_value);
  const Type &was = graph_.type(old_value), &now = graph_.type(value);
  const auto change = [&] {
    return &was == &now ? std::string("a reshape is a view where a size is one")
                        : fmt::format("{} would become {}", ToString(was), ToString(now));
  };
  if (&was != &now) {
    Type expected = was;
    expected.requires_grad |= reveals_gradients_ && now.requires_grad;
    if (!SameButForStrides(expected, now)) throw Declined(kTypeChanges, change());
  }
  if (ChangesVisibleStrides(old_value, new_value)) {
    throw Declined(kStridesVisible, fmt::format("{} would see another layout: {}",
                                                blame().Observer(old_value), change()));
  }
  replacements_.push_back({old_value, value});
  current_[old_value] = value;
}

bool Rewriter::ChangesVisibleStrides(ValueId old_value, const Arg& new_value) {
  const ValueId value = ToValue(new_value);
  const Type &was = graph_.type(old_value), &now = graph_.type(value);
  // No more can be done about axes of length one than the copy that restores the other strides.
  const bool is_copy =
      IsStaged(graph_.producer(value)) && Is(graph_, graph_.producer(value), Trait::kCopy);
  const bool changes =
      (&was != &now && was.shape == now.shape &&
       (!SameStrides(was, now) || (!is_copy && MayTipLayouts(was, now)))) ||
      (HasUncertainStrides(graph_, value) && !HasUncertainStrides(graph_, old_value));
  return changes && facts().visible_strides()[old_value];
}

void Rewriter::ReplaceWithFresh(ValueId old_value, const Arg& new_value) {
  const bool needs_copy = ChangesVisibleStrides(old_value, new_value);
  ReplaceUses(old_value, needs_copy ? CopyLike(new_value, graph_.type(old_value)) : new_value);
}

// A copy with the strides of `like`.
Arg Rewriter::CopyLike(const Arg& value, const Type& like) {
  const std::optional<std::vector<int>> order = DenseOrder(like);
  if (!order) throw Declined(kStridesVisible, "no copy has the strides of " + ToString(like));
  std::vector<int> back(order->size());
  for (size_t i = 0; i < order->size(); ++i) back[(*order)[i]] = static_cast<int>(i);
  const Arg format = Arg::MemoryFormat("contiguous_format");
  const Arg copy = Emit("clone", {Permute(value, *order), format});
  // Autograd restricts writes to views, so the last step is a copy too.
  return std::ranges::is_sorted(back) ? copy : Emit("clone", {Permute(copy, back)});
}

}  // namespace graphopt
