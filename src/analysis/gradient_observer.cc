#include "analysis/gradient_observer.h"

#include <absl/container/inlined_vector.h>

#include "analysis/node_call.h"
#include "ops/op_table.h"

namespace graphopt {
namespace {

// Keeps each question's cost constant along a chain of additions.
constexpr int kMaxSteps = 32;

bool IsCustom(const Node& node) {
  if (node.call != nullptr) return false;
  const std::string target = CanonicalTarget(node.kind(), node.syntax->target);
  const bool is_function = target.starts_with("torch.") && !target.starts_with("torch.ops.");
  return !is_function && !target.starts_with("aten.") && !target.starts_with("operator.") &&
         !target.starts_with('.');
}

}  // namespace

bool HandsGradientOn(const Graph& graph, NodeId id) {
  const Call* call = graph[id].call;
  return call != nullptr &&
         ((call->op->is_no_op && call->op->is(Trait::kSavesNoOperand)) || ViewedOperand(graph, id));
}

NodeId GradientObserver(const Graph& graph, ValueId value) {
  absl::InlinedVector<ValueId, 4> open = {value};
  for (int step = 0; step < kMaxSteps && !open.empty(); ++step) {
    value = open.back();
    open.pop_back();
    const NodeId id = graph.producer(value);
    if (!graph.type(value).requires_grad || !graph.has_one_use(value) || !graph[id].is_call())
      continue;
    if (IsCustom(graph[id])) return id;
    if (!graph[id].returns_tuple && HandsGradientOn(graph, id))
      open.insert(open.end(), graph.operands(id).begin(), graph.operands(id).end());
  }
  return {};
}

}  // namespace graphopt
