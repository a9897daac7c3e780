// Where nodes come from: an append-only log of rewrites, each pointing at what it consumed.
//
// A node holds one id into the log. Copying sets of sources into nodes would be quadratic, so they
// are resolved only when someone asks (explain/provenance.h).
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/types/span.h>

#include <deque>
#include <ranges>
#include <string>
#include <string_view>
#include <vector>

#include "ir/id.h"

namespace graphopt {

// A rule of a pass. Files spell it "pass:rule".
struct Cause {
  std::string_view pass, rule;

  static Cause Parse(std::string_view text);
  std::string ToString() const;
  bool operator==(const Cause&) const = default;
  template <class H>
  friend H AbslHashValue(H state, const Cause& cause) {
    return H::combine(std::move(state), cause.pass, cause.rule);
  }
};

// A node that some run was given, or one rewrite. Its text and causes live in a Pool.
struct Origin {
  std::string_view node;
  const Cause* made_by = nullptr;
  const Cause* removed_by = nullptr;  // The last rule to remove a node of this origin.
  LocationId location;
  uint32_t slices = 0;  // This many of what it consumed are a batch's siblings, in order.
};

class OriginLog {
 public:
  // What it consumed must be in the log already.
  OriginId Add(const Origin& origin, absl::Span<const OriginId> consumed = {});
  void NoteRemoval(OriginId id, const Cause* cause) {
    entries_[id.index].removed_by = NumberOf(cause);
  }

  uint32_t size() const { return static_cast<uint32_t>(entries_.size()); }
  auto ids() const {
    return std::views::iota(0U, size()) |
           std::views::transform([](uint32_t index) { return OriginId{index}; });
  }
  Origin operator[](OriginId id) const {
    const Entry& entry = entries_[id.index];
    const Details& details = details_[entry.details];
    return {details.node, causes_[entry.made_by], causes_[entry.removed_by], details.location,
            details.slices};
  }
  absl::Span<const OriginId> consumed(OriginId id) const {
    const uint32_t begin = id.index == 0 ? 0 : entries_[id.index - 1].consumed_end;
    return {consumed_.data() + begin, entries_[id.index].consumed_end - begin};
  }
  // If `id` comes from a batch of `count` by steps that consumed nothing else, its sibling `index`.
  OriginId FindSibling(OriginId id, size_t index, size_t count) const;
  // Of every node that any run was given, and some empty ones.
  auto names() const { return details_ | std::views::transform(&Details::node); }

  // The entries that reading the input added. Those before them are the work of earlier runs.
  struct Range {
    uint32_t begin = 0, end = 0;
  } input;
  // Whether it is a node of this run's input.
  bool is_source(OriginId id) const {
    return id.index >= input.begin && id.index < input.end && !(*this)[id].node.empty();
  }

 private:
  // Recording is bound by the pages that it touches, so entries are small, and never move.
  struct Entry {
    uint32_t made_by, removed_by, details, consumed_end;
  };
  struct Details {
    std::string_view node;
    LocationId location;
    uint32_t slices = 0;
  };
  uint32_t NumberOf(const Cause* cause);

  std::deque<Entry> entries_;
  std::deque<Details> details_ = {Details()};  // Most rewrites have none, and share the first.
  std::vector<const Cause*> causes_ = {nullptr};
  absl::flat_hash_map<const Cause*, uint32_t> cause_numbers_;
  std::vector<OriginId> consumed_;
};

// What became of an origin: a node descends from it, or else some rule removed the last that did.
struct Fate {
  bool lives = false;
  const Cause* removed_by = nullptr;
};
// One for each entry. `live` holds the origins of the nodes that are left.
std::vector<Fate> FindFates(const OriginLog& log, absl::Span<const OriginId> live);

}  // namespace graphopt
