#include "provenance/provenance.h"

#include <algorithm>

namespace graphopt {

using Origins = absl::Span<const OriginId>;

template <class Neighbours>
std::vector<OriginId> Provenance::Reach(Origins starts, const Neighbours& neighbours) {
  ++visit_;
  std::vector<OriginId> reached;
  const auto visit = [&](OriginId id) {
    if (std::exchange(last_visits_[id], visit_) != visit_) reached.push_back(id);
  };
  std::ranges::for_each(starts, visit);
  for (size_t i = 0; i < reached.size(); ++i) std::ranges::for_each(neighbours(reached[i]), visit);
  std::ranges::sort(reached);
  return reached;
}

std::vector<OriginId> Provenance::SourcesOf(OriginId origin) {
  std::vector<OriginId> sources = Reach(
      {origin}, [&](OriginId id) { return log_.is_source(id) ? Origins() : log_.consumed(id); });
  std::erase_if(sources, [&](OriginId id) { return !log_.is_source(id); });
  return sources;
}

std::vector<OriginId> Provenance::AncestorsOf(Origins origins) {
  return Reach(origins, [&](OriginId id) { return log_.consumed(id); });
}

std::vector<OriginId> Provenance::DescendantsOf(Origins origins) {
  if (consumers_.empty()) {
    consumers_.resize(log_.size());
    for (const OriginId id : log_.ids()) {
      for (const OriginId earlier : log_.consumed(id)) consumers_[earlier.index].push_back(id);
    }
  }
  return Reach(origins, [&](OriginId id) { return Origins(consumers_[id.index]); });
}

}  // namespace graphopt
