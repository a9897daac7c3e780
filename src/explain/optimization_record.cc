#include "explain/optimization_record.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

namespace graphopt {
namespace {

// Renumbers what a later run refers to, so that it follows what the record holds.
class Renumbering {
 public:
  Renumbering(OptimizationRecord& record, const Module& module)
      : first_origin_(record.origins.size()) {
    std::map<Location, LocationId> known;
    for (const Location& location : record.locations)
      known.emplace(location, LocationId{static_cast<uint32_t>(known.size())});
    for (const Location& location : module.locations) {
      const auto [entry, is_new] =
          known.emplace(location, LocationId{static_cast<uint32_t>(known.size())});
      if (is_new) record.locations.push_back(location);
      locations_.push_back(entry->second);
    }
  }

  OriginId operator[](OriginId id) const { return {id.index + first_origin_}; }
  LocationId operator[](LocationId id) const { return id ? locations_[id.index] : id; }

  MemoryProfile operator[](MemoryProfile profile) const {
    for (MemoryProfile::Point& point : profile.curve) point.origin = (*this)[point.origin];
    for (MemoryProfile::Holding& holding : profile.at_peak) {
      holding.origin = (*this)[holding.origin];
      holding.location = (*this)[holding.location];
    }
    return profile;
  }
  Listing operator[](Listing items) const {
    for (Item& item : items) {
      item.origin = (*this)[item.origin];
      item.location = (*this)[item.location];
    }
    return items;
  }

 private:
  uint32_t first_origin_;
  std::vector<LocationId> locations_;
};

struct Ancestry {
  std::string_view rule;
  std::vector<OriginId> origins;
};

absl::flat_hash_map<OriginId, Ancestry> Resolve(absl::Span<const Trace> traces,
                                                const Listing& earlier, const Listing& later,
                                                const OriginLog& log) {
  absl::flat_hash_map<std::string_view, OriginId> results;
  for (const Item& item : earlier) results.emplace(item.name, item.origin);
  absl::flat_hash_map<std::pair<std::string_view, std::string_view>, OriginId> inputs;
  for (const Item& item : later) inputs[{item.graph, item.name}] = item.origin;
  absl::flat_hash_map<OriginId, Ancestry> ancestries;
  for (const Trace& trace : traces) {
    const auto from = results.find(trace.earlier_node);
    const auto to =
        inputs.find(std::pair<std::string_view, std::string_view>(trace.graph, trace.node));
    if (from == results.end() || to == inputs.end()) continue;
    ancestries[to->second].rule = trace.rule;
    const OriginId sibling = log.FindSibling(from->second, trace.slice, trace.slices);
    ancestries[to->second].origins.push_back(sibling ? sibling : from->second);
  }
  return ancestries;
}

}  // namespace

std::string_view Decision::NamedRule() const {
  constexpr std::string_view kOpening = "the rule '";
  const size_t opening = message.find(kOpening);
  if (opening == std::string::npos) return "";
  const std::string_view rest = std::string_view(message).substr(opening + kOpening.size());
  return rest.substr(0, rest.find('\''));
}

void OptimizationRecord::AddRun(const Module& before, const Module& after,
                                std::vector<Decision> decided, absl::Span<const Trace> traces,
                                const Backend& pricer,
                                const std::optional<MemoryProfile>& differentiated) {
  const Renumbering renumbered(*this, after);
  Listing given = renumbered[ListNodes(before)];
  const auto ancestries = Resolve(traces, output, given, origins);
  for (const Item& item : output)
    origins.NoteRemoval(item.origin, pool->Intern(Cause{kTracer, "folded"}));

  std::vector<OriginId> consumed;
  for (const OriginId id : after.origins.ids()) {
    Origin origin = after.origins[id];
    consumed.clear();
    for (const OriginId earlier : after.origins.consumed(id))
      consumed.push_back(renumbered[earlier]);
    if (const auto traced = ancestries.find(renumbered[id]); traced != ancestries.end()) {
      origin.made_by = pool->Intern(Cause{kTracer, traced->second.rule});
      std::ranges::copy(traced->second.origins, std::back_inserter(consumed));
    }
    origin.node = pool->Store(origin.node);
    origin.location = renumbered[origin.location];
    for (const Cause** cause : {&origin.made_by, &origin.removed_by}) {
      if (*cause != nullptr) *cause = pool->Intern(**cause);
    }
    origins.Add(origin, consumed);
  }
  if (input.empty()) {
    input = std::move(given);
    origins.input = after.origins.input;
  }
  output = renumbered[ListNodes(after, &pricer)];
  if (differentiated) {
    memory_before = renumbered[*differentiated];
  } else if (!memory_before || before.backward) {
    memory_before = renumbered[ProfileMemory(before)];
  }
  memory_after = renumbered[ProfileMemory(after)];
  for (Decision& decision : decided) {
    decision.location = renumbered[decision.location];
    for (OriginId& origin : decision.origins) origin = renumbered[origin];
    decisions.push_back(std::move(decision));
  }
}

bool OptimizationRecord::IsRoot(OriginId id) const {
  const Cause* cause = origins[id].made_by;
  return origins.consumed(id).empty() || (cause != nullptr && *cause == Cause{kTracer, kInlined});
}

const Location& OptimizationRecord::location(LocationId id) const {
  static const auto* const kNowhere = new Location();
  return id ? locations[id.index] : *kNowhere;
}

std::vector<Fate> OptimizationRecord::FindFates() const {
  std::vector<OriginId> live;
  std::ranges::transform(output, std::back_inserter(live), &Item::origin);
  return graphopt::FindFates(origins, live);
}

}  // namespace graphopt
