#include "formats/history.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "ir/error.h"

namespace graphopt {

SavedHistory::SavedHistory(const Module& module, History history) {
  if (history == History::kOmit || !module.keeps_history) return;
  const OriginLog& full = module.origins;
  const auto tells_something = [&](OriginId id) {
    return id.index < full.input.begin || id.index >= full.input.end ||
           full[id].removed_by != nullptr;
  };
  if (std::ranges::none_of(full.ids(), tells_something)) return;
  const std::vector<Fate> fates = FindFates(full, module.LiveOrigins());
  std::vector<OriginId> kept, consumed;  // For each saved entry, the one that it copies.
  for (const OriginId id : full.ids()) {
    consumed.clear();
    for (const OriginId earlier : full.consumed(id)) consumed.push_back(numbers_[earlier.index]);
    Origin origin = full[id];
    const Cause* removal = std::exchange(origin.removed_by, nullptr);
    if (origin.made_by == nullptr && consumed.size() == 1) {
      numbers_.push_back(consumed.front());
    } else {
      numbers_.push_back(log_.Add(origin, consumed));
      kept.push_back(id);
    }
    if (removal != nullptr && !fates[kept[numbers_.back().index].index].lives) {
      log_.NoteRemoval(numbers_.back(), removal);
    }
  }
}

uint32_t AsIndex(int64_t number) {
  if (number < 0 || number >= OriginId::kNone) Fail("there is no entry {}", number);
  return static_cast<uint32_t>(number);
}

void AddOrigin(const Origin& origin, absl::Span<const OriginId> consumed, OriginLog& log) {
  if (origin.node.empty() && (origin.made_by == nullptr || consumed.empty())) {
    Fail("an entry of the history names a node, or a rule and the entries that it consumed");
  }
  for (const OriginId earlier : consumed) {
    if (earlier.index >= log.size()) Fail("the entry {} does not come before it", earlier.index);
  }
  if (origin.slices > consumed.size()) Fail("it has more slices than it consumed entries");
  log.Add(origin, consumed);
}

void CheckLocations(const OriginLog& log, size_t count) {
  for (const OriginId id : log.ids()) {
    const LocationId location = log[id].location;
    if (location && location.index >= count) {
      Fail("history[{}]: there is no location {}", id.index, location.index);
    }
  }
}

void WriteOrigins(Output& out, const OriginLog& log) {
  absl::flat_hash_map<const Cause*, std::string> spellings;
  const auto spell = [&](const Cause* cause) -> std::string_view {
    std::string& quoted = spellings[cause];
    if (quoted.empty()) quoted = Quote(cause->ToString());
    return quoted;
  };
  const auto write = [&](OriginId id) {
    out.FlushIfLong();
    const Origin& origin = log[id];
    Object object(out);
    object.Text("node", origin.node);
    if (origin.location) object.Key("location") << origin.location.index;
    if (origin.made_by != nullptr) object.Key("made_by") << spell(origin.made_by);
    if (!log.consumed(id).empty()) {
      WriteList(object.Key("from"), log.consumed(id), [&](OriginId each) { out << each.index; });
    }
    if (origin.slices > 0) object.Key("slices") << origin.slices;
    if (origin.removed_by != nullptr) object.Key("removed_by") << spell(origin.removed_by);
  };
  WriteList(out, log.ids(), write, kItemPerLine);
}

void ReadOrigin(Json json, Pool& pool, OriginLog& log) {
  At([&] { return fmt::format("history[{}]", log.size()); },
     [&] {
       const auto [node, location, made_by, from, slices, removed_by] =
           json.Fields({"node", "location", "made_by", "from", "slices", "removed_by"});
       const auto cause = [&](const std::optional<Json>& field) {
         return field ? pool.Intern(Cause::Parse(field->string())) : nullptr;
       };
       absl::InlinedVector<OriginId, 4> consumed;
       if (from) {
         for (const Json item : from->items()) consumed.push_back({AsIndex(item.integer())});
       }
       AddOrigin({node ? pool.Store(node->string()) : "", cause(made_by), cause(removed_by),
                  location ? LocationId{AsIndex(location->integer())} : LocationId(),
                  slices ? AsIndex(slices->integer()) : 0},
                 consumed, log);
     });
}

void WriteLocations(Output& out, absl::Span<const Location> locations) {
  const auto write = [&](const Location& location) {
    Object object(out);
    object.Text("file", location.file);
    if (location.line != 0) object.Key("line") << location.line;
    object.Text("code", location.code);
    object.Text("module", location.module);
  };
  WriteList(out, locations, write, kItemPerLine);
}

Location ReadLocation(Json json) {
  const auto [file, line, code, module] = json.Fields({"file", "line", "code", "module"});
  const auto text = [](const std::optional<Json>& field) {
    return std::string(field ? field->string() : "");
  };
  return {text(file), line ? line->integer() : 0, text(code), text(module)};
}

}  // namespace graphopt
