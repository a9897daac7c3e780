// What the report's tables and its plot are made of. The page filters these entries, and only then
// adds them up, so that a search for one layer shows that layer's figures.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string_view>
#include <tuple>

#include "explain/story.h"

namespace graphopt {

using Places = std::set<uint32_t>;  // Indices into the record's locations.

class Summary {
 public:
  Summary(RecordIndex& index, const Registry& registry)
      : record_(index.record()), index_(index), registry_(registry) {}

  // Where the user wrote the first node that each descends from, with `own` if none has a line.
  Places PlacesOf(absl::Span<const OriginId> origins, LocationId own) const;
  // For each item of the output.
  void AddCost(const Item& item, const Places& places);

  nlohmann::json Gather(std::string_view title);

 private:
  void AddSource(nlohmann::json& data) const;
  nlohmann::json Phases() const;
  bool Tidies(std::string_view pass) const;
  nlohmann::json Passes() const;
  nlohmann::json Rewrites() const;
  nlohmann::json Misses();
  nlohmann::json Costs() const;
  nlohmann::json Memory(const MemoryProfile& profile) const;
  // The one place under which a table lists it: on the line that most have, and `own` if it can.
  nlohmann::json Home(LocationId own, const Places& places) const;

  const OptimizationRecord& record_;
  RecordIndex& index_;
  const Registry& registry_;
  std::map<std::tuple<LocationId, Places, std::string_view, std::string_view, Item::Bound>, Cost>
      costs_;
};

}  // namespace graphopt
