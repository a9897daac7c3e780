// Where nodes come from: an append-only log of rewrites, each pointing at what it consumed.
//
// A node holds one id into the log. Copying sets of sources into nodes would be quadratic, so they
// are resolved only when someone asks (provenance/).
#pragma once

#include <absl/types/span.h>

#include <string_view>
#include <vector>

#include "ir/id.h"

namespace graphopt {

class OriginLog {
 public:
  // A node of the input. `name` must outlive the log, as must `rule` below.
  OriginId AddSource(std::string_view name) { return Derive(name, {}); }

  OriginId Derive(std::string_view rule, absl::Span<const OriginId> consumed) {
    entries_.push_back(
        {rule, static_cast<uint32_t>(consumed_.size()), static_cast<uint32_t>(consumed.size())});
    consumed_.insert(consumed_.end(), consumed.begin(), consumed.end());
    return {static_cast<uint32_t>(entries_.size() - 1)};
  }

  bool is_source(OriginId id) const { return entries_[id.index].count == 0; }
  // A source's node name, or a rewrite's rule.
  std::string_view name(OriginId id) const { return entries_[id.index].name; }
  absl::Span<const OriginId> consumed(OriginId id) const {
    return absl::MakeSpan(consumed_).subspan(entries_[id.index].first, entries_[id.index].count);
  }

  template <class Visit>
  void ForEachSource(const Visit& visit) const {
    for (const Entry& entry : entries_) {
      if (entry.count == 0) visit(entry.name);
    }
  }

 private:
  struct Entry {
    std::string_view name;
    uint32_t first, count;
  };
  std::vector<Entry> entries_;
  std::vector<OriginId> consumed_;
};

}  // namespace graphopt
