#include "passes/batch/restrictions.h"

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {

std::vector<Option> Restrictions::Declared() {
  return {{"devices", "", "If given, only on these types of device"},
          {"min_siblings", int64_t{2}, "Fewer calls are not batched"},
          {"max_siblings", int64_t{0}, "Larger groups are split; 0 is no limit"},
          {"same_producer", false, "Only calls whose first operands come from the same op"},
          {"same_users", false, "Only calls whose results go to the same ops"}};
}

Restrictions::Restrictions(const PassContext& context, const Pass& selection) {
  if (selection.options.empty()) return;
  devices = context.list_option("devices", selection.name);
  min_siblings = context.option<int64_t>("min_siblings", selection.name);
  max_siblings = context.option<int64_t>("max_siblings", selection.name);
  same_producer = context.option<bool>("same_producer", selection.name);
  same_users = context.option<bool>("same_users", selection.name);
}

bool Restrictions::TakesDevice(std::string_view device) const {
  return devices.empty() || std::ranges::count(devices, device.substr(0, device.find(':'))) > 0;
}

std::vector<std::string_view> Restrictions::SurroundingsOf(const Graph& graph, NodeId id) const {
  std::vector<std::string_view> ops;
  const auto add = [&](NodeId node) {
    ops.push_back(graph[node].is_call() ? TargetOf(graph[node]) : "");
  };
  if (same_users) {
    for (const Graph::UseId use : graph.uses(graph.result(id))) add(graph[use].user);
    std::ranges::sort(ops);
  }
  if (same_producer && graph.num_operands(id) > 0) add(graph.producer(graph.operand(id, 0)));
  return ops;
}

}  // namespace graphopt
