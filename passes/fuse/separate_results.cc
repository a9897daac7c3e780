#include "passes/fuse/separate_results.h"

#include <absl/container/flat_hash_set.h>

#include <bitset>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

constexpr int kMaxRounds = 3;
// A bit for each operand that takes a gradient and is no parameter, and the last for any result.
constexpr size_t kResult = 127;
using Sources = std::bitset<kResult + 1>;

bool IsParameter(const Graph& graph, ValueId value) {
  const Node& node = graph[graph.producer(value)];
  return node.kind() == NodeKind::kPlaceholder && node.syntax->role == Role::kParameter &&
         node.syntax->members.empty();
}

// Each result must depend on all the sources, and on no other result.
bool ResultsAreAlike(const Graph& graph, const Outlined& outlined) {
  const Graph& body = outlined.body.graph;
  const std::vector<NodeId> inputs = Placeholders(body);
  SideTable<ValueId, Sources> sources;
  Sources all;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!graph.type(outlined.operands[i]).requires_grad || IsParameter(graph, outlined.operands[i]))
      continue;
    if (all.count() == kResult) return false;
    all |= sources[body.result(inputs[i])].set(all.count());
  }
  SideTable<ValueId, bool> is_result;
  for (uint32_t i = 0; i < outlined.results.size(); ++i)
    is_result[body.operand(body.last(), i)] = graph.type(outlined.results[i]).requires_grad;

  for (const NodeId id : body.nodes()) {
    if (body[id].call == nullptr || !IsFloat(body.type(body.result(id)).dtype)) continue;
    const NodeCall call(body, id);
    Sources reached;
    for (size_t i = 0; i < call.args().size(); ++i) {
      if (call.op().PassesGradientTo(i))
        call.args()[i].ForEachRef([&](Ref ref) { reached |= sources[call.value(ref)]; });
    }
    for (const ValueId result : body.results(id)) {
      if (is_result[result] && reached != all) return false;
      sources[result] = reached;
      if (is_result[result]) sources[result].set(kResult);
    }
  }
  return true;
}

bool IsSound(Unit& unit, Regions& regions, const Candidate& candidate) {
  try {
    return !candidate.has_separate_results ||
           ResultsAreAlike(unit.graph, Outline(unit, regions, candidate));
  } catch (const Undecided&) {
    return false;
  }
}

}  // namespace

Regions FindRegionsAcrossResults(PassContext& context, Unit& unit, Formation formation) {
  absl::flat_hash_set<NodeId> apart;
  formation.keeps_apart = [&](NodeId id) { return apart.contains(id); };
  for (int round = 0; round < kMaxRounds; ++round) {
    Regions regions = FindRegions(context, unit, formation);
    bool is_sound = true;
    for (const Candidate& candidate : regions.candidates) {
      if (IsSound(unit, regions, candidate)) continue;
      apart.insert(candidate.nodes.begin(), candidate.nodes.end());
      is_sound = false;
    }
    if (is_sound) return regions;
  }
  formation.keeps_apart = Formation().keeps_apart;
  return FindRegions(context, unit, formation);
}

std::vector<int64_t> FindParameters(const Graph& graph, const Outlined& outlined) {
  std::vector<int64_t> positions;
  for (int64_t i = 0; i < std::ssize(outlined.operands); ++i) {
    const ValueId operand = outlined.operands[i];
    if (graph.type(operand).requires_grad && IsParameter(graph, operand)) positions.push_back(i);
  }
  return positions;
}

}  // namespace graphopt
