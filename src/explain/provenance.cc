#include "explain/provenance.h"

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

void Provenance::FindConsumers() {
  if (!consumers_.empty()) return;
  consumers_.resize(log_.size());
  for (const OriginId id : log_.ids()) {
    for (const OriginId earlier : log_.consumed(id)) consumers_[earlier.index].push_back(id);
  }
}

void Provenance::SkipRepeats(const std::function<bool(OriginId)>& is_silent) {
  constexpr int kLinksKept = 16;  // So an ordinary story keeps every step, in its order.
  FindConsumers();
  const auto comes_again = [&](OriginId link) {
    bool is_found = false;
    OriginId id = link;
    for (int step = 0; step < kLinksKept; ++step) {
      if (consumers_[id.index].size() != 1) return false;
      id = consumers_[id.index].front();
      is_found |= log_[id].made_by == log_[link].made_by;
    }
    return is_found;
  };
  std::vector<bool> is_skipped(log_.size());
  for (auto index = static_cast<uint32_t>(log_.size()); index-- > 0;) {
    for (OriginId& consumer : consumers_[index]) {
      if (is_skipped[consumer.index]) consumer = consumers_[consumer.index].front();
    }
    is_skipped[index] = comes_again({index}) && is_silent({index});
  }
}

std::vector<OriginId> Provenance::DescendantsOf(Origins origins) {
  FindConsumers();
  return Reach(origins, [&](OriginId id) { return Origins(consumers_[id.index]); });
}

}  // namespace graphopt
