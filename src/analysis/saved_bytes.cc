#include "analysis/saved_bytes.h"

#include <absl/container/flat_hash_set.h>

#include "analysis/node_call.h"

namespace graphopt {

double SavedBytes(const Module& module) {
  if (!module.backward) return 0;
  const Graph& graph = module.graph;
  absl::flat_hash_set<ValueId> counted;
  double bytes = 0;
  for (size_t i = 0; i < module.backward->saved.size(); ++i) {
    for (ValueId value = module.saved_value(i); counted.insert(value).second;) {
      const NodeId producer = graph.producer(value);
      if (!graph[producer].is_call()) break;
      const ValueId viewed = ViewedOperand(graph, producer);
      if (!viewed) {
        bytes += graph.type(value).bytes();
        break;
      }
      value = viewed;
    }
  }
  return bytes;
}

}  // namespace graphopt
