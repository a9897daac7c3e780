// Delta debugging, over a graph's nodes and then its results, until neither shrinks.
#include <algorithm>
#include <bit>

#include "api/experiment.h"
#include "formats/json.h"
#include "formats/names.h"

namespace graphopt {
namespace {

// Some nodes of a graph, as a program. What they read of the others becomes an input.
class Excerpt {
 public:
  Excerpt(const Module& whole, const Graph& graph, const std::vector<NodeId>& nodes)
      : graph_(graph), part_(whole) {
    part_.graph = {};
    part_.backward.reset();
    for (const NodeId id : nodes) is_kept_[id] = true;
    for (const NodeId id : nodes) Copy(id);
  }

  // Those that the graph returned, and those that have lost a reader.
  std::vector<ValueId> NaturalResults() {
    std::vector<ValueId> results;
    for (const NodeId id : graph_.nodes()) {
      if (!is_kept_[id] || !graph_[id].is_call()) continue;
      std::ranges::copy_if(graph_.results(id), std::back_inserter(results), [&](ValueId value) {
        for (const Graph::UseId use : graph_.uses(value)) {
          if (!is_kept_[graph_[use].user]) return true;
        }
        return false;
      });
    }
    return results;
  }

  std::string ToJson(const std::vector<ValueId>& results) && {
    Values operands;
    Args refs;
    for (const ValueId value : results) {
      refs.emplace_back(Ref{static_cast<uint32_t>(operands.size())});
      operands.push_back(Find(value));
    }
    Node output = graph_[graph_.last()];
    output.syntax =
        part_.pool->Intern(Syntax{.kind = NodeKind::kOutput, .args = {Arg::List(refs)}});
    part_.graph.Insert(output, operands, {});
    NameNewNodes(part_);
    return WriteJson(part_, History::kOmit);
  }

 private:
  void Copy(NodeId id) {
    Values operands;
    for (const ValueId operand : graph_.operands(id)) operands.push_back(Find(operand));
    Types types;
    for (const ValueId result : graph_.results(id)) types.push_back(&graph_.type(result));
    const bool is_input = graph_[id].kind() == NodeKind::kPlaceholder;
    const NodeId copy =
        part_.graph.Insert(graph_[id], operands, types, is_input ? body_ : NodeId());
    if (!is_input && !body_) body_ = copy;
    for (uint32_t i = 0; i < types.size(); ++i) {
      copies_[graph_.result(id, i)] = part_.graph.result(copy, i);
      part_.graph.label(part_.graph.result(copy, i)) = graph_.label(graph_.result(id, i));
    }
    if (graph_[id].kind() != NodeKind::kGetAttr) return;
    const auto& name = graph_[id].syntax->target;
    const auto subgraph = std::ranges::find(graph_.subgraphs, name, &Graph::Subgraph::name);
    if (subgraph != graph_.subgraphs.end() &&
        std::ranges::count(part_.graph.subgraphs, name, &Graph::Subgraph::name) == 0)
      part_.graph.subgraphs.push_back(*subgraph);
  }

  ValueId Find(ValueId value) {
    if (copies_[value]) return copies_[value];
    if (!graph_[graph_.producer(value)].is_call()) {
      Copy(graph_.producer(value));
      return copies_[value];
    }
    const Node input{.syntax = part_.pool->Intern(Syntax{.kind = NodeKind::kPlaceholder}),
                     .label = graph_.label(value)};
    return copies_[value] =
               part_.graph.result(part_.graph.Insert(input, {}, {&graph_.type(value)}, body_));
  }

  const Graph& graph_;
  Module part_;
  SideTable<NodeId, bool> is_kept_;
  SideTable<ValueId, ValueId> copies_;
  NodeId body_;
};

// Takes out ever shorter runs, for as long as the rest still fails.
template <class Item, class Fails>
void Minimize(std::vector<Item> items, const Fails& fails) {
  for (size_t run = std::bit_floor(items.size()); run > 0; run /= 2) {
    for (size_t end = items.size(); end > 0;) {
      const size_t start = end - std::min(run, end);
      std::vector<Item> rest(items.begin(), items.begin() + start);
      rest.insert(rest.end(), items.begin() + end, items.end());
      if (fails(rest)) items = std::move(rest);
      end = start;
    }
  }
}

std::vector<NodeId> NodesOf(const Graph& graph) {
  std::vector<NodeId> nodes;
  for (NodeId id = graph.first(); id != graph.last(); id = graph.next(id)) nodes.push_back(id);
  return nodes;
}

std::vector<ValueId> ResultsOf(const Graph& graph) {
  std::vector<ValueId> results;
  std::ranges::copy(graph.operands(graph.last()), std::back_inserter(results));
  return results;
}

class Reducer {
 public:
  Reducer(const Experiment& experiment, Module module)
      : experiment_(experiment), best_(std::move(module)) {
    const Experiment::Result result = experiment.Run(best_);
    if (!result.failure) Fail("the check finds no difference, so there is nothing to reduce");
    raises_ = result.has_raised;
    needs_rewrite_ = !experiment.Run(best_, 0).failure;
  }

  Module Run() && {
    if (best_.backward) TakeOneGraph();
    for (auto before = Measure(best_);; before = Measure(best_)) {
      const Module whole = best_;
      Minimize(NodesOf(whole.graph), [&](const std::vector<NodeId>& nodes) {
        Excerpt excerpt(whole, whole.graph, nodes);
        const std::vector<ValueId> results = excerpt.NaturalResults();
        return Try(std::move(excerpt).ToJson(results));
      });
      const Module part = best_;
      Minimize(ResultsOf(part.graph), [&](const std::vector<ValueId>& results) {
        return Try(Excerpt(part, part.graph, NodesOf(part.graph)).ToJson(results));
      });
      if (Measure(best_) >= before) break;
    }
    if (!needs_rewrite_ && best_.CountCalls() == 0)
      Fail("the check fails even on a graph with no calls, so the fault is not in this graph");
    return std::move(best_);
  }

 private:
  static std::tuple<size_t, size_t, size_t> Measure(const Module& module) {
    return {module.CountCalls(), NodesOf(module.graph).size(), ResultsOf(module.graph).size()};
  }

  void TakeOneGraph() {
    const Module pair = best_;
    for (const Graph* graph : {&pair.graph, &pair.backward->graph}) {
      if (Try(Excerpt(pair, *graph, NodesOf(*graph)).ToJson(ResultsOf(*graph)))) return;
    }
    Fail(
        "neither the forward nor the backward fails alone; reduce the graph that they came from, "
        "with --training");
  }

  // A candidate goes through its file, so that the reproducer is sure to reproduce.
  bool Try(const std::string& text) {
    try {
      Module candidate = ReadJson(text, *experiment_.catalog.ops);
      const Experiment::Result result = experiment_.Run(candidate);
      if (!result.failure || result.has_raised != raises_) return false;
      // A user's command may also fail because it misses a node that it knows.
      if (needs_rewrite_ && experiment_.Run(candidate, 0).failure) return false;
      best_ = std::move(candidate);
      return true;
    } catch (const Error&) {
      return false;
    }
  }

  const Experiment& experiment_;
  Module best_;
  bool raises_ = false, needs_rewrite_ = false;
};

}  // namespace

Module Reduce(const Experiment& experiment, const Module& module) {
  return Reducer(experiment, module).Run();
}

}  // namespace graphopt
