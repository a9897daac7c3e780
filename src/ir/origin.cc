#include "ir/origin.h"

#include "ir/error.h"

namespace graphopt {

Cause Cause::Parse(std::string_view text) {
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) Fail("expected 'pass:rule', not '{}'", text);
  return {text.substr(0, colon), text.substr(colon + 1)};
}

std::string Cause::ToString() const { return fmt::format("{}:{}", pass, rule); }

uint32_t OriginLog::NumberOf(const Cause* cause) {
  if (cause == nullptr) return 0;
  const auto [entry, is_new] = cause_numbers_.try_emplace(cause, causes_.size());
  if (is_new) causes_.push_back(cause);
  return entry->second;
}

OriginId OriginLog::Add(const Origin& origin, absl::Span<const OriginId> consumed) {
  const bool has_details = !origin.node.empty() || origin.location || origin.slices > 0;
  if (has_details) details_.push_back({origin.node, origin.location, origin.slices});
  consumed_.insert(consumed_.end(), consumed.begin(), consumed.end());
  entries_.push_back({NumberOf(origin.made_by), NumberOf(origin.removed_by),
                      static_cast<uint32_t>(has_details ? details_.size() - 1 : 0),
                      static_cast<uint32_t>(consumed_.size())});
  return {size() - 1};
}

OriginId OriginLog::FindSibling(OriginId id, size_t index, size_t count) const {
  // An earlier run's siblings are no nodes of this run's input.
  while (!is_source(id) && consumed(id).size() == 1) id = consumed(id).front();
  return index < count && (*this)[id].slices == count ? consumed(id)[index] : OriginId();
}

std::vector<Fate> FindFates(const OriginLog& log, absl::Span<const OriginId> live) {
  std::vector<Fate> fates(log.size());
  for (const OriginId id : live) fates[id.index].lives = true;
  for (const OriginId id : std::views::reverse(log.ids())) {
    Fate& fate = fates[id.index];
    if (fate.removed_by == nullptr) fate.removed_by = log[id].removed_by;
    if (fate.lives) fate.removed_by = nullptr;
    for (const OriginId earlier : log.consumed(id)) {
      Fate& inherited = fates[earlier.index];
      inherited.lives |= fate.lives;
      if (inherited.removed_by == nullptr) inherited.removed_by = fate.removed_by;
    }
  }
  return fates;
}

}  // namespace graphopt
