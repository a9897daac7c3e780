#include "analysis/inference.h"

#include "analysis/recorded_types.h"

namespace graphopt {
namespace {

// The types are inferred again, since eager picks some kernels, and so strides, by the gradients.
void Freeze(Graph& graph, NodeId id, Typer& typer, Pool& pool) {
  Node& node = graph[id];
  if (node.is_call()) node.mode.grad = false;
  Types inferred;
  if (node.call != nullptr && !node.has_recorded_types) {
    inferred = typer.Infer(node.call, node.mode, TypesOf(graph, graph.operands(id))).results;
    node.has_recorded_types = inferred.size() != graph.num_results(id);
  }
  for (const ValueId result : graph.results(id)) {
    Type type = inferred.size() == graph.num_results(id) ? *inferred[graph.result_index(result)]
                                                         : graph.type(result);
    type.requires_grad = false;
    graph.set_type(result, pool.Intern(type));
  }
}

}  // namespace

void FreezeForInference(Module& module, const OpTable& ops) {
  if (module.backward) return;
  Typer typer(ops, *module.pool);
  for (Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) {
      At([&] { return "without gradients, " + DescribeNode(module, (*graph)[id].label); },
         [&] { Freeze(*graph, id, typer, *module.pool); });
    }
    ReviewUnreliableTypes(*graph, typer);
  }
}

bool IsForInference(const Module& module) {
  const Graph& graph = module.graph;
  const auto requires_grad = [&](ValueId value) { return graph.type(value).requires_grad; };
  for (const NodeId id : graph.nodes()) {
    if (graph[id].is_call() ? graph[id].mode.grad
                            : std::ranges::any_of(graph.results(id), requires_grad))
      return false;
  }
  return !module.backward;
}

}  // namespace graphopt
