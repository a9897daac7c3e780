#include "analysis/coverage.h"

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

bool HasKernel(const Op& op) {
  return op.functional != nullptr ? HasKernel(*op.functional) : op.kernel || op.definition();
}

// The evaluator's elements are doubles.
bool CanEvaluate(const Graph& graph, NodeId id) {
  const auto is_beyond_doubles = [&](ValueId value) {
    const Type& type = graph.type(value);
    return type.is_tensor() &&
           (CategoryOf(type.dtype) == Category::kComplex || type.dtype == DType::kUInt64);
  };
  return HasKernel(*graph[id].call->op) &&
         std::ranges::none_of(graph.operands(id), is_beyond_doubles) &&
         std::ranges::none_of(graph.results(id), is_beyond_doubles);
}

}  // namespace

const Typing* InferFully(const Graph& graph, NodeId id, Typer& typer) {
  const Node& node = graph[id];
  if (node.call == nullptr) return nullptr;
  const Typing& typing = typer.Infer(node.call, node.mode, TypesOf(graph, graph.operands(id)));
  if (!typing.undecided.empty() || typing.results.size() != graph.num_results(id)) return nullptr;
  const auto is_open = [&](ValueId result) {
    return graph.has_uses(result) &&
           typing.results[graph.result_index(result)]->kind == Type::Kind::kUnknown;
  };
  // What a switch of modes returns is no data, and has no type to infer.
  const bool has_gap = std::ranges::any_of(graph.results(id), is_open);
  return has_gap && !EffectsOf(graph, id).barrier ? nullptr : &typing;
}

std::vector<std::string> ListUnevaluable(const Module& module, Typer& typer) {
  std::vector<std::string> targets;
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) {
      if (InferFully(*graph, id, typer) != nullptr && !CanEvaluate(*graph, id))
        targets.emplace_back(TargetOf((*graph)[id]));
    }
  }
  return targets;
}

}  // namespace graphopt
