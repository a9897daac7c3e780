// Resolves the origin log into nodes of the input.
#pragma once

#include <functional>
#include <vector>

#include "ir/origin.h"

namespace graphopt {

class Provenance {
 public:
  explicit Provenance(const OriginLog& log) : log_(log) {}

  // The input nodes that `origin` descends from, in the input's order.
  std::vector<OriginId> SourcesOf(OriginId origin);
  // These entries and all that they descend from, or that descend from them, oldest first.
  std::vector<OriginId> AncestorsOf(absl::Span<const OriginId> origins);
  std::vector<OriginId> DescendantsOf(absl::Span<const OriginId> origins);
  // A rule that merges one node after another leaves a chain as long as the graph. From now on
  // DescendantsOf steps over those of its links that are `is_silent`, and whose rule comes again.
  void SkipRepeats(const std::function<bool(OriginId)>& is_silent);

 private:
  void FindConsumers();
  template <class Neighbours>
  std::vector<OriginId> Reach(absl::Span<const OriginId> starts, const Neighbours& neighbours);

  const OriginLog& log_;
  std::vector<std::vector<OriginId>> consumers_;  // Built on first use.
  SideTable<OriginId, uint32_t> last_visits_;
  uint32_t visit_ = 0;
};

}  // namespace graphopt
