#include "passes/rules/candidates.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "passes/rules/graph_terms.h"

namespace graphopt::rules {
namespace {

constexpr size_t kMaxNodes = 32, kMaxResults = 256, kMaxUses = 4096;

bool Fits(Sort sort, const Arg& arg) {
  const auto is_integer = [](const Arg& each) { return each.is<Size>(); };
  switch (sort) {
    case Sort::kNumber:
      return arg.is<Float>() || is_integer(arg);
    case Sort::kInteger:
    case Sort::kAxis:
      return is_integer(arg);
    case Sort::kAxes:
    case Sort::kSizes:
      return arg.is_sequence() && std::ranges::all_of(arg.items(), is_integer);
    case Sort::kFlag:
      return arg.is<bool>();
    default:
      return arg.is<DType>();
  }
}

bool Mentions(const Form& form, const Op* op) {
  return form.op == op ||
         std::ranges::any_of(form.operands, [&](const Form& each) { return Mentions(each, op); });
}

}  // namespace

Args CandidatesFor(Sort sort, const Graph& graph, const Arg& value, const Args& operands) {
  const ValueId first = FirstOf(value);
  Args candidates;
  const auto offer = [&](const Arg& arg) {
    if (Fits(sort, arg) && std::ranges::count(candidates, arg) == 0) candidates.push_back(arg);
  };
  absl::flat_hash_set<ValueId> seen;
  int rank = graph.type(first).rank();
  Arg::List(operands).ForEachRef([&](Ref ref) {
    seen.insert({ref.index});
    rank = std::max(rank, graph.type({ref.index}).rank());
  });
  if (sort == Sort::kAxis) {
    for (int axis = 0; axis < std::max(rank, 1); ++axis) offer(axis);
    return candidates;
  }
  std::vector<ValueId> open = {first};
  for (size_t i = 0; i < std::min(open.size(), kMaxNodes); ++i) {
    const NodeId node = graph.producer(open[i]);
    if (!seen.insert(open[i]).second || graph[node].call == nullptr) continue;
    std::ranges::for_each(graph[node].call->args, offer);
    Arg::List(graph[node].call->args).ForEachLeaf(offer);
    std::ranges::copy(graph.operands(node), std::back_inserter(open));
  }
  // A normal form may leave these unsaid.
  const Type& type = graph.type(first);
  offer(type.dtype);
  offer(false);
  if (sort == Sort::kSizes) offer(Arg::List(type.shape));
  for (int i = 0; sort == Sort::kInteger && i < type.rank(); ++i) offer(type.shape[i]);
  for (int i = 0; sort == Sort::kInteger && i <= rank; ++i) offer(i);
  if (sort == Sort::kInteger && value.is_sequence()) offer(value.items().size());
  return candidates;
}

std::vector<ValueId> CandidateResults(const Rule& rule, const Graph& graph, const Args& bound,
                                      NodeId root) {
  const auto is_in_pattern = [&](const Op* op) {
    return std::ranges::any_of(rule.steps, [&](const Step& step) {
      return std::ranges::any_of(step.forms, [&](const Form& form) { return Mentions(form, op); });
    });
  };
  std::vector<ValueId> values;
  Arg::List(bound).ForEachRef([&](Ref ref) { values.push_back({ref.index}); });
  const size_t given = values.size();
  absl::flat_hash_set<NodeId> seen;
  for (size_t i = 0; i < values.size() && values.size() < given + kMaxResults; ++i) {
    for (const Graph::UseId use : graph.uses(values[i])) {
      const NodeId user = graph[use].user;
      if (seen.size() == kMaxUses) break;
      if (graph[user].call == nullptr || !seen.insert(user).second || graph.Precedes(root, user))
        continue;
      if (is_in_pattern(graph[user].call->op) || IsTransparent(graph, user))
        std::ranges::copy(graph.results(user), std::back_inserter(values));
    }
  }
  values.erase(values.begin(), values.begin() + static_cast<ptrdiff_t>(given));
  return values;
}

}  // namespace graphopt::rules
