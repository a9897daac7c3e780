// What batching does to a graph's peak memory. Siblings that were far apart now run at once, so the
// operands of some live longer, and the results of others are made sooner.
#pragma once

#include <vector>

#include "analysis/dependences.h"

namespace graphopt {

class MemoryBound {
 public:
  using Groups = std::vector<absl::Span<const NodeId>>;

  MemoryBound(const Graph& graph, const Dependences& dependences);

  // The bytes by which the peak may rise, for a share of the most that the graph's results take.
  double Allowance(double share) const;
  // The bytes by which batching these groups would raise it.
  double Growth(const Groups& groups) const;

 private:
  // Nothing says which inputs the caller keeps, so there is one for all and one for none.
  struct Peaks {
    double keeping = 0, freeing = 0;
  };
  Peaks Simulate(const Groups& groups) const;

  const Graph& graph_;
  const Dependences& dependences_;
  Peaks before_;
};

}  // namespace graphopt
