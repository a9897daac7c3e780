// What a commit tells the origin log. A null cause means that the module keeps no history.
#include <algorithm>

#include "rewrite/rewriter.h"

namespace graphopt {

OriginId Rewriter::Derive(const Cause* cause, absl::Span<const OriginId> consumed,
                          uint32_t slices) {
  if (cause == nullptr) return consumed.front();
  return context_.module().origins.Add({.made_by = cause, .slices = slices}, consumed);
}

void Rewriter::ReplacesSlices(size_t count) {
  slices_.clear();
  for (const Replacement& each : absl::MakeSpan(replacements_).last(count))
    slices_.push_back(graph_[graph_.producer(each.old_value)].label.origin);
}

// New nodes descend from what they replace, and from the nodes that they absorb.
std::vector<OriginId> Rewriter::ConsumedOrigins(const std::vector<NodeId>& dead) {
  std::vector<OriginId> consumed = credited_;
  for (const Replacement& each : replacements_) {
    consumed.push_back(graph_[graph_.producer(each.old_value)].label.origin);
  }
  for (const NodeId node : retired_) consumed.push_back(graph_[node].label.origin);
  if (!context_.module().keeps_history) return consumed;
  for (const NodeId node : dead) {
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
  if (slices_.empty()) return consumed;
  std::vector<OriginId> sorted = slices_, all = slices_;
  std::ranges::sort(sorted);
  std::ranges::set_difference(consumed, sorted, std::back_inserter(all));
  return all;
}

void Rewriter::RecordOrigins(const Cause* cause, const std::vector<NodeId>& dead) {
  OriginLog& log = context_.module().origins;
  for (const NodeId node : dead) {
    if (cause == nullptr || IsStaged(node)) continue;
    log.NoteRemoval(graph_[node].label.origin, cause);
    if (!graph_[node].returns_tuple) continue;
    for (const ValueId result : graph_.results(node))
      log.NoteRemoval(graph_.label(result).origin, cause);
  }
  if (staged_.empty()) return;
  const auto slices = static_cast<uint32_t>(slices_.size());
  const auto attribute = [&](NodeId node, OriginId origin) {
    graph_[node].label.origin = origin;
    for (const ValueId result : graph_.results(node)) graph_.label(result).origin = origin;
  };
  const OriginId origin = Derive(cause, ConsumedOrigins(dead), slices);
  for (const NodeId node : staged_) attribute(node, origin);
  for (const auto& [node, repeated] : repeats_) attribute(node, Derive(cause, {repeated}));

  // A slice of a batched op descends from its own sibling alone.
  if (replacements_.size() > 1) {
    std::pair<ValueId, OriginId> last;
    for (const auto& [old_value, new_value] : counterparts_) {
      if (!IsStaged(graph_.producer(new_value))) continue;
      if (last.first != old_value)
        last = {old_value, Derive(cause, {graph_.label(old_value).origin})};
      graph_.label(new_value).origin = last.second;
      graph_.label(new_value).location = graph_.label(old_value).location;
    }
  }
}

// A new value takes the name and metadata of the one that it replaces.
void Rewriter::InheritLabel(const Cause* cause, const Replacement& replacement) {
  const auto [old_value, new_value] = replacement;
  const NodeId old_node = graph_.producer(old_value), new_node = graph_.producer(new_value);
  const auto inherit = [&](Label& from, Label& to) {
    if (merges_origins_ && !IsStaged(new_node)) to.origin = Derive(cause, {to.origin, from.origin});
    if (!IsStaged(new_node) || !to.name.empty()) return;
    to = {std::exchange(from.name, {}), from.meta, from.location ? from.location : to.location,
          to.origin};
  };
  inherit(graph_.label(old_value), graph_.label(new_value));
  if (!graph_[old_node].returns_tuple) return;
  if (IsStaged(new_node)) {
    graph_.label(new_value).origin =
        Derive(cause, {graph_.label(old_value).origin, graph_[old_node].label.origin});
  }
  const bool is_whole = graph_[new_node].returns_tuple && graph_.result_index(old_value) == 0 &&
                        graph_.num_results(new_node) == graph_.num_results(old_node);
  if (is_whole) inherit(graph_[old_node].label, graph_[new_node].label);
}

}  // namespace graphopt
