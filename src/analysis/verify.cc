#include "analysis/verify.h"

#include <algorithm>

#include "analysis/coverage.h"
#include "analysis/node_call.h"

namespace graphopt {
namespace {

void VerifyArguments(const Graph& graph, NodeId id, const InputSymbols& symbols) {
  const auto verify = [&](const Arg& leaf) {
    if (leaf.is<Ref>() && leaf.get<Ref>().index >= graph.num_operands(id)) {
      Fail("an argument has no operand");
    }
    if (leaf.is<Size>() && !symbols.CanCompute(leaf.get<Size>())) {
      Fail("the size {} cannot be computed from the graph's inputs", leaf.get<Size>());
    }
  };
  const Node& node = graph[id];
  for (const Arg& arg : node.call != nullptr ? node.call->args : node.syntax->args) {
    arg.ForEachLeaf(verify);
  }
}

void VerifyNode(const Graph& graph, NodeId id, const InputSymbols& symbols, Typer& typer) {
  const Node& node = graph[id];
  if ((node.kind() == NodeKind::kOutput) != (id == graph.last())) {
    Fail("a graph ends with its output, and has only one");
  }
  if (!node.label.origin) Fail("it has no origin");
  for (const ValueId operand : graph.operands(id)) {
    const NodeId producer = graph.producer(operand);
    if (graph.is_erased(producer) || !graph.Precedes(producer, id)) {
      Fail("an operand is not defined before it");
    }
  }
  VerifyArguments(graph, id, symbols);
  if (node.call == nullptr || node.has_recorded_types) return;
  const Typing& typing = typer.Infer(node.call, node.mode, TypesOf(graph, graph.operands(id)));
  if (typing.results != TypesOf(graph, graph.results(id))) {
    Fail("its type does not follow from its operands'");
  }
}

bool MayReceive(const Type& receiver, const Type& sent) {
  if (receiver.kind != sent.kind) {
    return receiver.kind == Type::Kind::kUnknown || sent.kind == Type::Kind::kUnknown;
  }
  return receiver.dtype == sent.dtype && MayBeEqual(receiver.shape, sent.shape);
}

size_t CountReturned(const Graph& graph) {
  const Arg& returned = graph[graph.last()].syntax->args.front();
  if (!returned.is_sequence()) Fail("each graph of a training program must return a list");
  return returned.items().size();
}

void VerifyPair(const Module& module) {
  const Graph& forward = module.graph;
  const auto& [backward, saved, tangents] = *module.backward;
  if (tangents.size() != CountReturned(forward)) {
    Fail("'tangents' has {} entries, but the forward has {} results", tangents.size(),
         CountReturned(forward));
  }
  if (CountReturned(backward) != Placeholders(forward).size()) {
    Fail("the backward returns {} gradients, but the forward has {} placeholders",
         CountReturned(backward), Placeholders(forward).size());
  }
  SideTable<NodeId, int> senders;
  const auto send = [&, &backward = backward](ValueId value, NodeId receiver) {
    ++senders[receiver];
    const Type& expected = backward.type(backward.result(receiver));
    if (MayReceive(expected, forward.type(value))) return;
    Fail("{} of the backward is {}, but the forward's '{}' is {}",
         DescribeNode(module, backward[receiver].label), ToString(expected),
         forward.label(value).name, ToString(forward.type(value)));
  };
  for (size_t i = 0; i < saved.size(); ++i) send(module.saved_value(i), saved[i]);
  const Args& results = forward[forward.last()].syntax->args.front().items();
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (!tangents[i]) continue;
    if (!results[i].is<Ref>()) Fail("result {} has a tangent, but is no node", i);
    send(forward.operand(forward.last(), results[i].get<Ref>().index), tangents[i]);
  }
  for (const NodeId id : Placeholders(backward)) {
    if (senders[id] == 1) continue;
    Fail("{} of the backward must be listed once in 'saved' or 'tangents', not {} times",
         DescribeNode(module, backward[id].label), senders[id]);
  }
}

// Two forms of one symbolic size, such as n and 2*(n//2) for an even n, meet at the example.
Type AtExamples(Type type) {
  const auto settle = [](Size& size) {
    const auto example = size.Evaluate([](const Symbol& symbol) { return symbol.example; });
    if (example) size = *example;
  };
  std::ranges::for_each(type.shape, settle);
  std::ranges::for_each(type.strides, settle);
  type.value.reset();
  return type;
}

bool Agree(const Type& recorded, const Type& inferred) {
  if (inferred.kind == Type::Kind::kUnknown) return true;
  const Type a = AtExamples(recorded), b = AtExamples(inferred);
  return SameButForStrides(a, b) && SameStrides(a, b);
}

}  // namespace

std::vector<NodeId> Placeholders(const Graph& graph) {
  std::vector<NodeId> placeholders;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].kind() == NodeKind::kPlaceholder) placeholders.push_back(id);
  }
  return placeholders;
}

void Verify(const Module& module, Typer& typer) {
  for (const Graph* graph : module.AllGraphs()) {
    const InputSymbols symbols(*graph);
    for (const NodeId id : graph->nodes()) {
      At([&] { return DescribeNode(module, (*graph)[id].label); },
         [&] { VerifyNode(*graph, id, symbols, typer); });
    }
  }
  if (module.backward) VerifyPair(module);
}

TypeAudit AuditTypes(const Module& module, Typer& typer) {
  TypeAudit audit;
  for (const Graph* graph : module.AllGraphs()) {
    for (const NodeId id : graph->nodes()) {
      const Node& node = (*graph)[id];
      if (!node.is_call()) continue;
      const Typing* typing = InferFully(*graph, id, typer);
      if (typing == nullptr) {
        audit.not_inferred.emplace_back(TargetOf(node));
        continue;
      }
      ++audit.inferred;
      for (const ValueId result : graph->results(id)) {
        const Type& inferred = *typing->results[graph->result_index(result)];
        if (!node.has_recorded_types || Agree(graph->type(result), inferred)) continue;
        audit.disagreements.push_back(
            fmt::format("{}: the file says {}, but {} gives {}", DescribeNode(module, node.label),
                        ToString(graph->type(result)), TargetOf(node), ToString(inferred)));
      }
    }
  }
  return audit;
}

InputSymbols::InputSymbols(const Graph& graph) {
  const auto add = [this](const Size& size) {
    if (const Symbol* symbol = size.symbol()) names_.insert(symbol->name);
  };
  for (const NodeId id : graph.nodes()) {
    if (graph[id].kind() != NodeKind::kPlaceholder) break;
    const Type& type = graph.type(graph.result(id));
    std::ranges::for_each(type.shape, add);
    if (type.value) add(*type.value);
  }
}

bool InputSymbols::CanCompute(const Size& size) const {
  return size.DependsOnlyOn([this](const Symbol& symbol) { return names_.contains(symbol.name); });
}

}  // namespace graphopt
