#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include "explain/record_files.h"
#include "formats/files.h"
#include "formats/history.h"

namespace graphopt {
namespace {

std::string TextOf(Json object, std::string_view key) {
  const std::optional<Json> value = object.Find(key);
  return std::string(value ? value->string() : "");
}

double NumberOf(Json object, std::string_view key) {
  const std::optional<Json> value = object.Find(key);
  return value ? value->real() : 0;
}

uint32_t IndexBelow(size_t limit, std::string_view what, Json json) {
  const uint32_t index = AsIndex(json.integer());
  if (index >= limit) Fail("there is no {} {}", what, index);
  return index;
}

class Reader {
 public:
  OptimizationRecord record;

  void ReadProvenance(Json json) {
    for (const Json each : Member(json, "locations").items())
      record.locations.push_back(ReadLocation(each));
    for (const Json each : Member(json, "history").items())
      ReadOrigin(each, *record.pool, record.origins);
    CheckLocations(record.origins, record.locations.size());
    record.input = ReadListing(Member(json, "input"));
    record.output = ReadListing(Member(json, "output"));
  }

  void ReadDecision(Json json) {
    Decision decision{TextOf(json, "pass"),    Member(json, "applied").flag(),
                      TextOf(json, "code"),    TextOf(json, "node"),
                      TextOf(json, "message"), LocationOf(json, "location")};
    for (const Json each : Member(json, "origins").items())
      decision.origins.push_back(OriginOf(each));
    decision.gain = {NumberOf(json, "gain_seconds"), NumberOf(json, "gain_bytes")};
    record.decisions.push_back(std::move(decision));
  }

  void ReadStatistics(Json json) {
    const auto measures = [](Json object) {
      return Measures{
          {.calls = Member(object, "calls").integer(), .seconds = NumberOf(object, "seconds")},
          NumberOf(object, "saved_bytes")};
    };
    record.target = TextOf(json, "target");
    for (const Json each : Member(json, "phases").items()) {
      record.phases.push_back({TextOf(each, "name"), measures(Member(each, "before")),
                               measures(Member(each, "after"))});
    }
    for (const Json each : Member(json, "passes").items()) {
      record.passes.emplace_back(TextOf(each, "name"), TextOf(each, "summary"));
    }
    for (const Json each : Member(json, "warnings").items())
      record.warnings.emplace_back(each.string());
    if (const auto memory = json.Find("memory_before")) record.memory_before = ReadMemory(*memory);
    if (const auto memory = json.Find("memory_after")) record.memory_after = ReadMemory(*memory);
  }

 private:
  MemoryProfile ReadMemory(Json json) const {
    using Holding = MemoryProfile::Holding;
    MemoryProfile profile{.backward_begins = Member(json, "backward_begins").integer(),
                          .input_bytes = NumberOf(json, "input_bytes")};
    for (const Json each : Member(json, "curve").items()) {
      const auto point = each.items();
      if (point.size() != 3) Fail("a point of a curve is [call, bytes, origin]");
      profile.curve.push_back({point[0].integer(), point[1].real(), OriginOf(point[2])});
    }
    for (const Json each : Member(json, "at_peak").items()) {
      profile.at_peak.push_back(
          {Holding::Role(ParseChoice("role", TextOf(each, "role"), Holding::kRoleNames)),
           TextOf(each, "op"), TextOf(each, "type"), LocationOf(each, "location"),
           OriginOf(Member(each, "origin")), Member(each, "count").integer(),
           NumberOf(each, "bytes")});
    }
    return profile;
  }

  OriginId OriginOf(Json json) const { return {IndexBelow(record.origins.size(), "origin", json)}; }

  LocationId LocationOf(Json object, std::string_view key) const {
    const std::optional<Json> value = object.Find(key);
    return value ? LocationId{IndexBelow(record.locations.size(), "location", *value)}
                 : LocationId();
  }

  Listing ReadListing(Json list) const {
    Listing items;
    for (const Json json : list.items()) {
      Item item{TextOf(json, "graph"),
                TextOf(json, "node"),
                Item::Kind(ParseChoice("kind", TextOf(json, "kind"), Item::kKindNames)),
                TextOf(json, "op"),
                TextOf(json, "type"),
                TextOf(json, "text")};
      for (const Json each : Member(json, "operands").items())
        item.operands.push_back(IndexBelow(items.size(), "earlier node", each));
      item.origin = OriginOf(Member(json, "origin"));
      item.borrows_location = json.Find("near").has_value();
      item.location = LocationOf(json, item.borrows_location ? "near" : "location");
      item.target = TextOf(json, "target");
      item.seconds = NumberOf(json, "seconds");
      if (const auto bound = json.Find("bound"))
        item.bound = Item::Bound(ParseChoice("bound", bound->string(), Item::kBoundNames));
      items.push_back(std::move(item));
    }
    return items;
  }
};

}  // namespace

OptimizationRecord LoadRecord(const std::filesystem::path& folder) {
  Reader reader;
  const auto read = [&](const std::string& place, std::string_view text,
                        void (Reader::*method)(Json)) {
    At([&] { return (folder / place).string(); },
       [&] {
         const JsonTape tape = ParseJson(text);
         CheckArtifactsVersion({tape, 0});
         (reader.*method)({tape, 0});
       });
  };
  read("provenance.json", ReadFile(folder / "provenance.json", kArtifactFile),
       &Reader::ReadProvenance);
  read("statistics.json", ReadFile(folder / "statistics.json", kArtifactFile),
       &Reader::ReadStatistics);
  const std::string remarks = ReadFile(folder / "remarks.jsonl", kArtifactFile);
  size_t number = 0;
  for (const auto line : absl::StrSplit(remarks, '\n')) {
    ++number;
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    read(fmt::format("remarks.jsonl:{}", number), {line.data(), line.size()},
         &Reader::ReadDecision);
  }
  return std::move(reader.record);
}

}  // namespace graphopt
