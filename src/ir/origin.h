// Where nodes come from: an append-only log of rewrites, each pointing at what it consumed.
//
// A node holds one id into the log. Copying sets of sources into nodes would be quadratic, so they
// are resolved only when someone asks (provenance/).
#pragma once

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
  OriginId Add(const Origin& origin, absl::Span<const OriginId> consumed = {}) {
    entries_.push_back(origin);
    consumed_.insert(consumed_.end(), consumed.begin(), consumed.end());
    bounds_.push_back(static_cast<uint32_t>(consumed_.size()));
    return {size() - 1};
  }
  void NoteRemoval(OriginId id, const Cause* cause) { entries_[id.index].removed_by = cause; }

  uint32_t size() const { return static_cast<uint32_t>(entries_.size()); }
  auto ids() const {
    return std::views::iota(0U, size()) |
           std::views::transform([](uint32_t index) { return OriginId{index}; });
  }
  const Origin& operator[](OriginId id) const { return entries_[id.index]; }
  absl::Span<const OriginId> consumed(OriginId id) const {
    return {consumed_.data() + bounds_[id.index], bounds_[id.index + 1] - bounds_[id.index]};
  }

  // The entries that reading the input added. Those before them are the work of earlier runs.
  struct Range {
    uint32_t begin = 0, end = 0;
  } input;
  // Whether it is a node of this run's input.
  bool is_source(OriginId id) const {
    return id.index >= input.begin && id.index < input.end && !(*this)[id].node.empty();
  }

 private:
  std::deque<Origin> entries_;  // Growing a vector would cost more than all the recording.
  std::vector<uint32_t> bounds_ = {0};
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
