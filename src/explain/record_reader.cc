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
  }

 private:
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
