#include "formats/names.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

std::string_view StemOf(const Node& node) {
  if (node.call == nullptr && !node.syntax->members.empty()) return "pack";
  if (node.call == nullptr) return node.kind() == NodeKind::kGetAttr ? "constant" : "saved";
  std::string_view name = node.call->op->name;
  if (node.call->op->is_overload() && !node.call->op->schema.target.starts_with("aten."))
    name.remove_prefix(name.find('.') + 1);
  return name.substr(0, name.find('.'));
}

}  // namespace

void NameNewNodes(Module& module) {
  std::vector<std::pair<Label*, std::string_view>> unnamed;
  absl::flat_hash_map<std::string_view, size_t> counts;
  const auto want = [&](Label& label, std::string_view stem) {
    if (!label.name.empty()) return;
    unnamed.emplace_back(&label, stem);
    counts[stem] = 0;
  };
  absl::flat_hash_set<const Node*> tangents;
  for (const NodeId id : module.backward ? module.backward->tangents : std::vector<NodeId>()) {
    if (id) tangents.insert(&module.backward->graph[id]);
  }
  for (Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) {
      Node& node = (*graph)[id];
      if (node.label.name.empty())
        want(node.label, tangents.contains(&node) ? "tangent" : StemOf(node));
      if (!node.returns_tuple) continue;
      for (const ValueId result : graph->results(id)) {
        if (graph->has_uses(result)) want(graph->label(result), "getitem");
      }
    }
  }
  if (unnamed.empty()) return;

  // Only a name that is a wanted stem, perhaps with a suffix, can be in the way.
  absl::flat_hash_set<std::string_view> taken;
  const auto take = [&](std::string_view name) {
    if (counts.contains(name) || counts.contains(name.substr(0, name.rfind('_'))))
      taken.insert(name);
  };
  std::ranges::for_each(module.origins.names(), take);
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) {
      take((*graph)[id].label.name);
      if (!(*graph)[id].returns_tuple) continue;
      for (const ValueId result : graph->results(id)) take(graph->label(result).name);
    }
  }
  for (const auto& [label, stem] : unnamed) {
    size_t& count = counts[stem];
    std::string name;
    do {
      name = count == 0 ? std::string(stem) : fmt::format("{}_{}", stem, count);
      ++count;
    } while (taken.contains(name));
    label->name = module.pool->Store(name);
  }
}

}  // namespace graphopt
