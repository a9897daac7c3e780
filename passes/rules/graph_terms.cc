#include "passes/rules/graph_terms.h"

#include <absl/container/flat_hash_map.h>

namespace graphopt::rules {
namespace {

constexpr size_t kMaxSources = 8;
constexpr int kMaxDepth = 512;

class Importer {
 public:
  Importer(const Graph& graph, const Args& leaves, Terms& terms, std::vector<NodeId>& nodes)
      : graph_(graph), terms_(terms), nodes_(nodes) {
    for (const Arg& leaf : leaves) leaf.ForEachRef([&](Ref ref) { known_[{ref.index}] = ref; });
  }

  Arg Import(ValueId value, int depth) {
    if (const auto known = known_.find(value); known != known_.end()) return known->second;
    const NodeId node = graph_.producer(value);
    if (graph_[node].call == nullptr || depth > kMaxDepth || !EffectsOf(graph_, node).is_pure())
      GiveUp("it has another operand, or effects");
    Args args = graph_[node].call->args;
    for (Arg& arg : args)
      arg.ReplaceRefs([&](Ref ref) { return Import(graph_.operand(node, ref.index), depth + 1); });
    nodes_.push_back(node);
    uint32_t index = 0;
    terms_.Emit(*graph_[node].call->op, std::move(args)).ForEachLeaf([&](const Arg& term) {
      if (index < graph_.num_results(node)) known_.emplace(graph_.result(node, index++), term);
    });
    if (index != graph_.num_results(node)) GiveUp("its results are not known");
    return known_.at(value);
  }

 private:
  const Graph& graph_;
  Terms& terms_;
  std::vector<NodeId>& nodes_;
  absl::flat_hash_map<ValueId, Arg> known_;
};

}  // namespace

bool IsTransparent(const Graph& graph, NodeId node) {
  const Call* call = graph[node].call;
  if (call == nullptr || graph.num_operands(node) == 0 || graph[node].returns_tuple) return false;
  try {
    return IsTransparent(*call->op) || (call->op->is_no_op && graph.num_operands(node) == 1 &&
                                        call->op->is_no_op(NodeCall(graph, node)));
  } catch (const Error&) {
    return false;
  }
}

Values SourcesOf(const Graph& graph, ValueId value) {
  Values sources = {value};
  while (sources.size() < kMaxSources && IsTransparent(graph, graph.producer(sources.back())))
    sources.push_back(graph.operand(graph.producer(sources.back()), 0));
  return sources;
}

Arg TermsOf(const Graph& graph, Arg values, const Args& leaves, Terms& terms,
            std::vector<NodeId>& nodes) {
  Importer importer(graph, leaves, terms, nodes);
  values.ReplaceRefs([&](Ref ref) { return importer.Import({ref.index}, 0); });
  return values;
}

}  // namespace graphopt::rules
