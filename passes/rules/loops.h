// Notices rules that go on rewriting what rules have made.
#pragma once

#include <vector>

#include "passes/rules/matcher.h"

namespace graphopt::rules {

// For one sweep of one graph.
class Loops {
 public:
  // The rules that would go round if this match fired, or none.
  std::vector<const Rule*> Find(const Match& match);
  // Says that it has fired, and made the nodes from `first` to before `end`.
  void Record(const Match& match, NodeId first, NodeId end);

 private:
  struct Firing {
    const Rule* rule;
    Args variables;
  };
  // A firing, and those that have matched nothing but what the family has made.
  using Family = std::vector<Firing>;

  Id<Family> FamilyOf(const Match& match);

  std::vector<Family> families_;
  SideTable<NodeId, Id<Family>> makers_;
};

}  // namespace graphopt::rules
