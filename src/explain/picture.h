// The dataflow as a Graphviz graph, with siblings folded into one box.
#pragma once

#include <string>
#include <vector>

#include "explain/listing.h"

namespace graphopt {

struct Picture {
  std::string dot;
  std::vector<uint32_t> boxes;  // For each item. Box 7 has the id "box7".
};

// Past a few hundred boxes, which nobody could read, neighbouring depths are folded too.
Picture DrawDataflow(const Listing& items);

}  // namespace graphopt
