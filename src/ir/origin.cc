#include "ir/origin.h"

#include "ir/error.h"

namespace graphopt {

Cause Cause::Parse(std::string_view text) {
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) Fail("expected 'pass:rule', not '{}'", text);
  return {text.substr(0, colon), text.substr(colon + 1)};
}

std::string Cause::ToString() const { return fmt::format("{}:{}", pass, rule); }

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
