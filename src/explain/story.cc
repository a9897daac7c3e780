#include "explain/story.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <map>
#include <tuple>

namespace graphopt {

namespace {

using enum Pass::Kind;

// PyTorch's tracing, which stands between the two runs under `torch.compile`.
const Pass& Tracer() {
  static const auto* const kPass =
      new Pass{.sentences = {{"forward", "traced into the post-grad graph"},
                             {"backward", "its gradient is computed in the backward"},
                             {kInlined, "its subgraph is traced into the post-grad graph"},
                             {"folded", "PyTorch's tracing leaves it no node of its own"}},
               .kind = kLowering};
  return *kPass;
}

}  // namespace

const Pass& RecordIndex::PassNamed(std::string_view name) const {
  static const auto* const kUnknown = new Pass();
  const auto found = std::ranges::find(registry_.passes, name, &Pass::name);
  if (found != registry_.passes.end()) return *found;
  return name == kTracer ? Tracer() : *kUnknown;
}

std::string_view RecordIndex::AdviceFor(std::string_view code) const {
  const auto found = std::ranges::find(reasons_, code, &Reason::code);
  return found == reasons_.end() ? "" : found->advice;
}

// A copy or a view that a rewrite or autograd made on purpose is nothing that the user can remove,
// unless a layout that their own call sees is what keeps it.
bool RecordIndex::IsAboutPlumbing(const Decision& refusal, OriginId origin) const {
  if (!Is(refusal.pass, kRemovingNoOps)) return false;
  for (; !log_.consumed(origin).empty(); origin = log_.consumed(origin).front()) {
    const Cause* cause = log_[origin].made_by;
    if (cause == nullptr || Is(cause->pass, kNormalizing)) continue;
    return !Is(cause->pass, kBatching) || refusal.code != kStridesVisible.code;
  }
  return false;
}

// Batching meets each call again once it is lowered, and has said its word on the call as written.
bool RecordIndex::IsSecondThought(const Decision& refusal, OriginId origin) const {
  if (!Is(refusal.pass, kBatching) || refusal.code == kNeedsMemory.code) return false;
  for (; !log_.consumed(origin).empty(); origin = log_.consumed(origin).front()) {
    const Cause* cause = log_[origin].made_by;
    if (cause != nullptr && Is(cause->pass, kLowering)) return true;
  }
  return false;
}

RecordIndex::RecordIndex(const OptimizationRecord& record, const Registry& registry)
    : record_(record),
      log_(record.origins),
      registry_(registry),
      reasons_(registry.AllReasons()),
      provenance_(log_),
      fates_(record.FindFates()) {
  for (uint32_t i = 0; i < record.input.size(); ++i) {
    const Item& item = record.input[i];
    inputs_[item.origin].push_back(i);
    if (item.kind != Item::Kind::kCall) continue;
    calls_of_op_[item.op].push_back(&item);
    ++signature_counts_[SignatureOf(item)];
  }
  for (uint32_t i = 0; i < record.output.size(); ++i)
    outputs_[record.output[i].origin].push_back(i);
  for (const OriginId id : log_.ids()) {
    first_roots_.push_back(record.IsRoot(id) ? id : FirstRootOf(log_.consumed(id).front()));
    for (uint32_t slice = 0; slice < log_[id].slices; ++slice)
      batches_[log_.consumed(id)[slice]].emplace_back(id, slice);
  }

  absl::flat_hash_set<std::pair<std::string_view, OriginId>> applied_later;
  for (const Decision& decision : std::views::reverse(record.decisions)) {
    bool stands = false;
    for (const OriginId origin : decision.origins) {
      if (decision.applied) applied_later.emplace(decision.pass, origin);
      // One origin can cover many nodes, so the rewrite may have been of another.
      const bool was_overcome =
          applied_later.contains(std::pair<std::string_view, OriginId>(decision.pass, origin)) &&
          outputs_[origin].empty();
      if (!decision.applied && (was_overcome || !fates_[origin.index].lives)) continue;
      if (!decision.applied &&
          (IsAboutPlumbing(decision, origin) || IsSecondThought(decision, origin)))
        continue;
      decisions_[origin].push_back(&decision);
      stands = !decision.applied;
    }
    if (stands) refusals_.push_back(&decision);
  }
  std::ranges::reverse(refusals_);
  provenance_.SkipRepeats([&](OriginId id) {
    return outputs_[id].empty() && batches_[id].empty() &&
           std::ranges::all_of(decisions_[id], &Decision::applied);
  });
}

Story RecordIndex::Tell(const std::vector<OriginId>& path, ItemsAt& ends) {
  Story story;
  std::vector<const Decision*> decisions;
  for (const OriginId id : path) {
    std::ranges::copy(ends[id], std::back_inserter(story.items));
    std::ranges::copy(decisions_[id], std::back_inserter(decisions));
    const Cause* cause = log_[id].made_by;
    if (cause != nullptr && std::ranges::count(story.steps, cause, &Story::Step::cause) == 0)
      story.steps.push_back({cause});
  }
  std::ranges::sort(story.items);
  std::ranges::sort(decisions);
  absl::flat_hash_set<std::tuple<std::string_view, std::string_view, std::string_view>> said;
  for (const Decision* decision : decisions) {
    if (!decision->applied) {
      if (said.emplace(decision->pass, decision->code, decision->message).second)
        story.refusals.push_back(decision);
      continue;
    }
    for (Story::Step& step : story.steps) {
      if (step.decision == nullptr && *step.cause == Cause{decision->pass, decision->code})
        step.decision = decision;
    }
  }
  return story;
}

Story RecordIndex::WhatBecameOf(absl::Span<const OriginId> origins) {
  const std::vector<OriginId> path = provenance_.DescendantsOf(origins);
  Story story = Tell(path, outputs_);
  if (story.items.empty()) story.removed_by = fates_[origins.front().index].removed_by;
  if (origins.size() > 1) return story;
  std::map<OriginId, std::vector<uint32_t>> slices_on_path;
  for (const OriginId id : path) {
    for (const auto& [batch, slice] : batches_[id]) slices_on_path[batch].push_back(slice);
  }
  for (const auto& [batch, slices] : slices_on_path) {
    const auto step = std::ranges::find(story.steps, log_[batch].made_by, &Story::Step::cause);
    if (slices.size() == 1 && step != story.steps.end() && !step->slice) step->slice = slices[0];
  }
  return story;
}

Story RecordIndex::WhereFrom(absl::Span<const OriginId> origins) {
  const std::vector<OriginId> path = provenance_.AncestorsOf(origins);
  Story story = Tell(path, inputs_);
  std::ranges::copy_if(path, std::back_inserter(story.roots),
                       [&](OriginId id) { return record_.IsRoot(id); });
  return story;
}

const Item* RecordIndex::InputAt(OriginId origin) {
  return inputs_[origin].empty() ? nullptr : &record_.input[inputs_[origin].front()];
}

absl::Span<const OriginId> RecordIndex::SlicesOf(OriginId origin) {
  for (const OriginId id : provenance_.AncestorsOf({origin}) | std::views::reverse) {
    if (log_[id].slices > 0) return log_.consumed(id).first(log_[id].slices);
  }
  return {};
}

std::string RecordIndex::SignatureOf(const Item& item) const {
  std::string signature = item.op + "(";
  for (const uint32_t operand : item.operands) {
    const std::string& type = record_.input[operand].type;
    signature += (signature.back() == '(' ? "" : ", ") + type.substr(0, type.find('{')) +
                 (type.find('}') == std::string::npos ? "" : type.substr(type.find('}') + 1));
  }
  return signature + ")";
}

std::string RecordIndex::WhyUntouched(const Item& item) const {
  if (item.kind == Item::Kind::kUnknownCall) {
    return fmt::format(
        "graphopt does not know {}, and leaves it alone. Unless its effects are declared, nothing "
        "moves across it.",
        item.op);
  }
  if (!item.is_call()) return "It is no call, so there is nothing to rewrite.";
  const auto is_batching = [this](const auto& pass) { return Is(pass.first, kBatching); };
  if (std::ranges::none_of(record_.passes, is_batching))
    return "No pass that ran applies to it, and batching did not run.";
  const std::vector<const Item*>& calls = calls_of_op_.at(item.op);
  if (calls.size() == 1)
    return fmt::format("It is the only call of {}, so it has no sibling to be batched with.",
                       item.op);
  const std::string signature = SignatureOf(item);
  if (signature_counts_.at(signature) > 1) {
    return fmt::format(
        "Other calls of {} take the same types, but their arguments differ, or no pass that ran "
        "batches such a call.",
        item.op);
  }
  const Item& other = *calls[calls.front() == &item ? 1 : 0];
  return fmt::format(
      "No other call of {} takes the same types, so it has no sibling: this is {}, and '{}' is {}.",
      item.op, signature, other.name, SignatureOf(other));
}

std::vector<Miss> RecordIndex::GroupMisses() const {
  using Key =
      std::tuple<std::string_view, std::string_view, std::string_view, std::string_view, int64_t>;
  absl::flat_hash_map<Key, size_t> indices;
  absl::flat_hash_set<std::pair<size_t, std::string_view>> counted;  // Cleanup meets a node often.
  std::vector<Miss> misses;
  for (const Decision* refusal : refusals_) {
    const Location& location =
        record_.location(refusal->location ? refusal->location
                                           : log_[FirstRootOf(refusal->origins.front())].location);
    const auto [entry, is_new] = indices.try_emplace(
        {refusal->pass, refusal->code, refusal->NamedRule(), location.file, location.line},
        misses.size());
    if (is_new) misses.emplace_back();
    if (counted.emplace(entry->second, refusal->node).second)
      misses[entry->second].push_back(refusal);
  }
  return misses;
}

}  // namespace graphopt
