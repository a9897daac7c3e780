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

// Besides additions, the ops whose derivative for one parameter is the identity.
constexpr auto kAddends = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"addcdiv", "self"},
    {"addcmul", "self"},
    {"addmm", "self"},
    {"baddbmm", "self"},
    {"fmod.Tensor", "self"},
    {"linear", "bias"},
    {"remainder.Tensor", "self"},
});

bool IsAddend(const Graph& graph, ValueId value, NodeId user) {
  const NodeCall call(graph, user);
  return std::ranges::any_of(kAddends, [&](const auto& addend) {
    const auto [op, parameter] = addend;
    return call.op().name == op && call[parameter].template is<Ref>() &&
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
  if (ViewedOperand(graph, user) || op.name == "cat" || op.name == "stack" ||
      op.name.starts_with("sum") || op.functional != nullptr)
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
