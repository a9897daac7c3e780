// The origin log and the source locations, as files hold them.
#pragma once

#include <vector>

#include "formats/json_text.h"
#include "formats/output.h"
#include "ir/module.h"

namespace graphopt {

enum class History : uint8_t { kKeep, kOmit };

// What a graph file keeps of a module's log: nothing until a pass has changed something, and never
// the entries that only say that a node was read again.
class SavedHistory {
 public:
  SavedHistory(const Module& module, History history);

  const OriginLog& log() const { return log_; }
  // Its number in `log()`, or none if that is empty.
  OriginId operator[](OriginId id) const {
    return numbers_.empty() ? OriginId() : numbers_[id.index];
  }

 private:
  OriginLog log_;
  std::vector<OriginId> numbers_;
};

// A number in a file that counts or names an entry. Throws Invalid if it cannot.
uint32_t AsIndex(int64_t number);
// Adds an entry that a file states. Throws Invalid if it does not fit the log.
void AddOrigin(const Origin& origin, absl::Span<const OriginId> consumed, OriginLog& log);
// Throws Invalid if an entry's location is not among the first `count`.
void CheckLocations(const OriginLog& log, size_t count);

void WriteOrigins(Output& out, const OriginLog& log);
void ReadOrigin(Json json, Pool& pool, OriginLog& log);

void WriteLocations(Output& out, absl::Span<const Location> locations);
Location ReadLocation(Json json);

}  // namespace graphopt
