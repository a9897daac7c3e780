#include "analysis/shared_gradients.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <array>

#include "analysis/gradient_observer.h"
#include "analysis/node_call.h"

namespace graphopt {
namespace {

// Keeps each question's cost constant. Past it, the answer is the careful one.
constexpr int kMaxSteps = 64;

bool IsAddend(const Graph& graph, ValueId value, NodeId user) {
  const NodeCall call(graph, user);
  return std::ranges::any_of(call.op().roles, [&](const auto& each) {
    const auto& [role, parameter] = each;
    return role == OperandRole::kAddend && call.is_tensor(parameter) &&
           call.operand(parameter) == value;
  });
}

// Adding two gradients makes a new tensor.
bool GetsAnotherGradient(const Graph& graph, GradientPaths& paths, ValueId value, NodeId user) {
  int steps = 0;
  for (const Graph::UseId use : graph.uses(value)) {
    const NodeId other = graph[use].user;
    if (++steps > kMaxSteps) break;
    if (other != user && graph.num_results(other) == 1 && !ViewedOperand(graph, other) &&
        graph.type(graph.result(other)).requires_grad && paths[graph.result(other)] == paths[value])
      return true;
  }
  return false;
}

}  // namespace

bool GetsGradientOf(const Graph& graph, ValueId value, NodeId user) {
  const Type& type = graph.type(value);
  if (!type.requires_grad) return false;
  if (graph[user].call == nullptr) return true;
  const Op& op = *graph[user].call->op;
  if (ViewedOperand(graph, user) || op.is(Trait::kConcat) || op.is(Trait::kSum) ||
      op.functional != nullptr)
    return true;
  // The gradient of an operand that was broadcast is a sum.
  return (HandsGradientOn(graph, user) || IsAddend(graph, value, user)) &&
         ProveEqual(type.numel(), graph.type(graph.result(user)).numel()) != Truth::kNo;
}

bool MayShareGradient(const Graph& graph, ValueId value) {
  for (const Graph::UseId use : graph.uses(value)) {
    if (GetsGradientOf(graph, value, graph[use].user)) return true;
  }
  return false;
}

bool MayBecomeInputsGradient(const Graph& graph, GradientPaths& paths, ValueId value, NodeId user) {
  absl::InlinedVector<std::pair<ValueId, NodeId>, 4> open = {{value, user}};
  for (int step = 0; step < kMaxSteps && !open.empty(); ++step) {
    const auto [each, reader] = open.back();
    open.pop_back();
    if (!graph.type(each).requires_grad || GetsAnotherGradient(graph, paths, each, reader))
      continue;
    const NodeId producer = graph.producer(each);
    if (!graph[producer].is_call()) return true;
    for (const ValueId operand : graph.operands(producer)) {
      if (GetsGradientOf(graph, operand, producer)) open.emplace_back(operand, producer);
    }
  }
  return !open.empty();
}

}  // namespace graphopt
