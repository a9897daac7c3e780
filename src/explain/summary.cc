#include "explain/summary.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "explain/paths.h"
#include "explain/sources.h"

namespace graphopt {

using Data = nlohmann::json;

Places Summary::PlacesOf(absl::Span<const OriginId> origins, LocationId own) const {
  Places places;
  bool has_line = false;
  for (const OriginId origin : origins) {
    const LocationId place = record_.origins[index_.FirstRootOf(origin)].location;
    if (place) places.insert(place.index);
    has_line |= !record_.location(place).file.empty();
  }
  if (!has_line && own) places.insert(own.index);
  return places;
}

Data Summary::Home(LocationId own, const Places& places) const {
  if (places.empty()) return {};
  std::map<std::pair<std::string_view, int64_t>, size_t> counts;
  const auto count_at = [&](uint32_t place) -> size_t& {
    return counts[{record_.locations[place].file, record_.locations[place].line}];
  };
  for (const uint32_t place : places) ++count_at(place);
  return std::ranges::max(
      places, {}, [&](uint32_t place) { return std::pair(count_at(place), place == own.index); });
}

void Summary::AddCost(const Item& item, const Places& places) {
  if (item.seconds > 0)
    costs_[{item.location, places, item.op, item.graph, item.bound}] +=
        {.calls = 1, .seconds = item.seconds};
}

void Summary::AddSource(Data& data) const {
  std::map<std::pair<std::string, int64_t>, size_t> rows;
  Data& source = data["source"] = Data::array();
  for (const auto& [file, lines] : GatherSources(record_.locations)) {
    for (const auto& [number, text] : lines) {
      rows[{file, number}] = source.size();
      source.push_back({{"file", file}, {"number", number}, {"text", text}});
    }
  }
  std::vector<std::set<std::string>> weights(record_.locations.size());
  for (const Item& item : record_.input) {
    for (const uint32_t operand : item.operands) {
      if (item.is_call() && item.location && record_.input[operand].kind == Item::Kind::kWeight)
        weights[item.location.index].insert(PathOf(record_.input[operand]));
    }
  }
  Data& places = data["places"] = Data::array();
  for (const Location& location : record_.locations) {
    Data place = {{"module", location.module},
                  {"brief", location.Brief()},
                  {"weights", weights[places.size()]}};
    if (!location.file.empty()) place["line"] = rows.at({location.file, location.line});
    places.push_back(std::move(place));
  }
}

Data Summary::Phases() const {
  const auto measures = [](const Measures& each) {
    return Data{
        {"calls", each.cost.calls}, {"seconds", each.cost.seconds}, {"bytes", each.saved_bytes}};
  };
  Data phases = Data::array();
  for (const Phase& phase : record_.phases) {
    phases.push_back({{"name", phase.name},
                      {"before", measures(phase.before)},
                      {"after", measures(phase.after)}});
  }
  return phases;
}

// Much of what such a pass removes is what other passes left behind.
bool Summary::Tidies(std::string_view pass) const {
  return std::ranges::any_of(registry_.pipelines, [&](const Pipeline& pipeline) {
    return pipeline.repeats && !pipeline.is_rerun && std::ranges::count(pipeline.steps, pass) > 0;
  });
}

Data Summary::Passes() const {
  Data passes = Data::object();
  for (const Pass& pass : registry_.passes) {
    // One that makes another stage is a different request, and no way to gain more.
    if (!pass.is_opt_in || pass.produces) continue;
    passes[pass.name] = {{"summary", pass.summary},
                         {"is_off", true},
                         {"is_lossy", pass.numerics == Numerics::kLossy}};
  }
  for (const auto& [name, summary] : record_.passes)
    passes[name] = {{"summary", summary}, {"tidies", Tidies(name)}};
  return passes;
}

Data Summary::Rewrites() const {
  // With the first message, and how many nodes they are about.
  std::map<std::tuple<std::string_view, std::string_view, LocationId, Places>,
           std::pair<std::string_view, size_t>>
      alike;
  for (const Decision& each : record_.decisions) {
    using enum Pass::Kind;
    if (!each.applied || index_.Is(each.pass, kNormalizing) || index_.Is(each.pass, kLowering))
      continue;
    const Places places = PlacesOf(each.origins, each.location);
    const auto entry =
        alike.try_emplace({each.pass, each.code, each.location, places}, each.message, 0).first;
    entry->second.second += each.origins.size();
  }
  Data rewrites = Data::array();
  for (const auto& [key, tally] : alike) {
    const auto& [pass, code, location, places] = key;
    rewrites.push_back({{"pass", pass},
                        {"code", code},
                        {"home", Home(location, places)},
                        {"places", places},
                        {"message", tally.first},
                        {"count", tally.second}});
  }
  return rewrites;
}

Data Summary::Misses() {
  Data misses = Data::array();
  for (const Miss& miss : index_.GroupMisses()) {
    std::vector<OriginId> origins;
    std::map<std::pair<LocationId, Places>, std::vector<const Decision*>> by_place;
    for (const Decision* refusal : miss) {
      std::ranges::copy(refusal->origins, std::back_inserter(origins));
      by_place[{refusal->location, PlacesOf(refusal->origins, refusal->location)}].push_back(
          refusal);
    }
    Data cases = Data::array();
    for (const auto& [place, refusals] : by_place) {
      Gain gain;
      for (const Decision* refusal : refusals)
        gain = {gain.seconds + refusal->gain.seconds, gain.bytes + refusal->gain.bytes};
      cases.push_back({{"home", Home(place.first, place.second)},
                       {"places", place.second},
                       {"message", refusals.front()->message},
                       {"count", refusals.size()},
                       {"seconds", gain.seconds},
                       {"bytes", gain.bytes}});
    }
    const Decision& first = *miss.front();
    const Pass& pass = index_.PassNamed(first.pass);
    misses.push_back(
        {{"pass", first.pass},
         {"code", first.code},
         {"node", first.node},
         {"is_users", pass.name.empty() || !pass.plugin.empty() || !first.NamedRule().empty()},
         {"rule", first.NamedRule()},
         {"advice", index_.AdviceFor(first.code)},
         {"cases", std::move(cases)},
         {"input", index_.WhereFrom(origins).items}});
  }
  return misses;
}

Data Summary::Costs() const {
  Data costs = Data::array();
  for (const auto& [key, cost] : costs_) {
    const auto& [location, places, op, graph, bound] = key;
    costs.push_back({{"home", Home(location, places)},
                     {"places", places},
                     {"op", op},
                     {"graph", graph},
                     {"bound", Item::kBoundNames[static_cast<size_t>(bound)]},
                     {"count", cost.calls},
                     {"seconds", cost.seconds}});
  }
  return costs;
}

Data Summary::Memory(const MemoryProfile& profile) const {
  Data curve = Data::array(), holdings = Data::array();
  for (const auto& [call, bytes, origin] : profile.curve)
    curve.push_back({{"call", call}, {"bytes", bytes}, {"home", Home({}, PlacesOf({origin}, {}))}});
  for (const MemoryProfile::Holding& each : profile.at_peak) {
    const Places places = each.location ? Places{each.location.index} : PlacesOf({each.origin}, {});
    holdings.push_back(
        {{"home", Home(each.location, places)},
         {"places", places},
         {"role", MemoryProfile::Holding::kRoleNames[static_cast<size_t>(each.role)]},
         {"op", each.op},
         {"type", each.type},
         {"count", each.count},
         {"bytes", each.bytes}});
  }
  return {{"curve", std::move(curve)},
          {"holdings", std::move(holdings)},
          {"backward", profile.backward_begins},
          {"inputs", profile.input_bytes}};
}

Data Summary::Gather(std::string_view title) {
  Data data = {{"title", title}, {"target", record_.target}, {"warnings", record_.warnings}};
  AddSource(data);
  data["phases"] = Phases();
  data["passes"] = Passes();
  data["rewrites"] = Rewrites();
  data["misses"] = Misses();
  data["costs"] = Costs();
  if (record_.memory_before && record_.memory_after) {
    data["memory"] = {{"before", Memory(*record_.memory_before)},
                      {"after", Memory(*record_.memory_after)}};
  }
  return data;
}

}  // namespace graphopt
