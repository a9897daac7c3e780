#include "backends/tuning/policy.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/node_call.h"
#include "backends/tuning/table.h"

namespace graphopt {
namespace {

constexpr size_t kOperandsNamed = 3;

// A symbolic size goes by its example, as it does in the cost model.
std::string DescribeTensor(const Type& type) {
  std::vector<double> sizes;
  std::ranges::transform(type.shape, std::back_inserter(sizes), &Size::Estimate);
  return fmt::format("{}[{:.0f}]", ShortName(type.dtype), fmt::join(sizes, ", "));
}

std::string DescribeCall(const Graph& graph, NodeId node) {
  std::vector<std::string> operands;
  std::string_view device = "cpu";
  size_t count = 0;
  for (const ValueId operand : graph.operands(node)) {
    const Type& type = graph.type(operand);
    if (!type.is_tensor()) continue;
    if (++count <= kOperandsNamed) operands.push_back(DescribeTensor(type));
    if (type.device != "cpu")
      device = std::string_view(type.device).substr(0, type.device.find(':'));
  }
  if (count > kOperandsNamed) operands.push_back(fmt::format("{} more", count - kOperandsNamed));
  const std::string_view op =
      graph[node].call != nullptr ? OpName(graph, node) : TargetOf(graph[node]);
  return fmt::format("{}({}){}{}", op, fmt::join(operands, ", "), device == "cpu" ? "" : " on ",
                     device == "cpu" ? "" : device);
}

}  // namespace

Policy Policies::Judge(std::string_view pass, const Graph& graph, NodeId node, Extent chain) {
  if (ignores_cost_) return Policy::kAlways;
  if (table_ == nullptr) return Policy::kEstimate;
  std::string name = fmt::format("{}: ", pass);
  if (chain.siblings > 0) name += fmt::format("{} x ", chain.siblings);
  name += DescribeCall(graph, node);
  if (chain.groups > 1) name += fmt::format(" in a chain of {}", chain.groups);
  const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
  if (module_.backward ||
      (graph[node].mode.grad && std::ranges::any_of(graph.results(node), requires_grad))) {
    name += " for training";
  }
  const auto found = table_->decisions.find(name);
  return decisions_[name] = found != table_->decisions.end() ? found->second : table_->otherwise;
}

bool Policies::was_of_no_use() const {
  const auto is_listed = [this](const auto& each) {
    return table_->decisions.contains(each.first);
  };
  return !decisions_.empty() && !table_->decisions.empty() &&
         std::ranges::none_of(decisions_, is_listed);
}

}  // namespace graphopt
