// The options by which a user narrows what one selection of the batching engine takes.
#pragma once

#include <string>
#include <vector>

#include "rewrite/pass.h"

namespace graphopt {

struct Restrictions {
  static std::vector<Option> Declared();

  // None for a selection that does not declare them.
  Restrictions(const PassContext& context, const Pass& selection);

  bool TakesDevice(std::string_view device) const;
  // What siblings must have in common, of the nodes around them.
  std::vector<std::string_view> SurroundingsOf(const Graph& graph, NodeId id) const;

  std::vector<std::string> devices;
  size_t min_siblings = 0, max_siblings = 0;
  bool same_producer = false, same_users = false;
};

}  // namespace graphopt
