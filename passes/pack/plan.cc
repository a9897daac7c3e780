#include "passes/pack/plan.h"

#include <algorithm>
#include <map>

#include "analysis/node_call.h"
#include "pipeline/pipeline.h"

namespace graphopt {
namespace {

// For each of an option's patterns, whether it names the weight or a module that holds it.
std::vector<bool> Matches(const std::vector<std::string>& patterns, const Node& weight) {
  const std::string path(weight.syntax->target.empty() ? weight.label.name : weight.syntax->target);
  std::vector<bool> matches;
  matches.reserve(patterns.size());
  for (const std::string& pattern : patterns) matches.push_back(MatchesPath(pattern, path));
  return matches;
}

bool IsCandidate(PassContext& context, Unit& unit, NodeId id) {
  const Node& node = unit.graph[id];
  const ValueId weight = unit.graph.result(id);
  const Type& type = unit.graph.type(weight);
  if (node.syntax->role != Role::kParameter || !node.syntax->alias_group.empty()) return false;
  if (!type.is_tensor() || !type.numel().is_constant() || type.numel() == 0 ||
      !type.is_contiguous())
    return false;
  Storage& storage = unit.facts.storage();
  GradientPaths& paths = unit.facts.gradient_paths();
  const bool gets_none =
      type.requires_grad && paths.is_differentiable() && paths[weight] == GradientPaths::kEmpty;
  return !gets_none && !storage.IsWritten(weight) && !storage.Escapes(weight) &&
         !storage.OffsetObserver(weight) && !GetsSparseGradient(unit.graph, weight) &&
         std::ranges::count(Matches(context.list_option("exclude"), node), true) == 0;
}

Module TryBatching(PassContext& context) {
  Module batched = context.module();
  Unit& unit = context.units().front();
  for (const NodeId id : unit.graph.nodes()) {
    if (unit.graph[id].kind() != NodeKind::kPlaceholder) break;
    if (!IsCandidate(context, unit, id)) continue;
    Syntax syntax = *unit.graph[id].syntax;
    syntax.members.emplace_back(unit.graph[id].label.name);
    batched.graph[id].syntax = batched.pool->Intern(std::move(syntax));
  }
  Settings settings = context.settings();
  for (const Pass& pass : context.registry().passes) {
    if (pass.is_opt_in || !pass.plugin.empty()) settings.Set(pass.name, "false");
  }
  settings.Set("passes", "cleanup,combine");
  settings.Set("merge_vectors", "false");  // It would hide which vectors belong together.
  settings.Set("rewrite_limit", "-1");
  settings.Set("provenance", "false");
  RunPipeline(batched, context.typer().ops(), context.registry(), settings);
  return batched;
}

Shape ShapeOf(const Graph& graph, NodeId concat, const std::vector<NodeId>& members) {
  Shape shape = graph.type(graph.result(members.front())).shape;
  const NodeCall call(graph, concat);
  if (OpName(graph, concat) == "cat" && call.axis("dim") == 0) {
    for (const NodeId member : members | std::views::drop(1))
      shape.front() += graph.type(graph.result(member)).shape.front();
  } else {
    shape.insert(shape.begin(), std::ssize(members));
  }
  const ValueId concatenated = graph.result(concat);
  if (shape != graph.type(concatenated).shape || !graph.has_one_use(concatenated)) return shape;
  const NodeId reader = graph[*graph.uses(concatenated)].user;
  return OpName(graph, reader) == "reshape" ? graph.type(graph.result(reader)).shape : shape;
}

}  // namespace

bool GetsSparseGradient(const Graph& graph, ValueId weight) {
  for (const Graph::UseId use : graph.uses(weight)) {
    if (graph[graph[use].user].call == nullptr) continue;
    const NodeCall reader(graph, graph[use].user);
    if (reader.has("sparse") && reader.flag("sparse")) return true;
  }
  return false;
}

std::vector<Pack> PlanPacks(PassContext& context) {
  const Module batched = TryBatching(context);
  const Graph& graph = batched.graph;  // Its placeholders have the ids of ours.
  GradientPaths paths(graph);
  std::vector<Pack> packs;
  SideTable<NodeId, bool> is_taken;
  for (const NodeId id : graph.nodes()) {
    const std::string_view name = OpName(graph, id);
    if (!Is(graph, id, Trait::kConcat) || graph[id].has_recorded_types) continue;
    const bool is_along_rows = name == "cat" && NodeCall(graph, id).axis("dim") == 0;
    // A pack gets one gradient, so a loss must reach all of its members or none.
    using Kind =
        std::tuple<DType, std::string, bool, GradientPaths::Set, std::string, std::vector<bool>>;
    std::map<Kind, std::vector<NodeId>> kinds;
    for (const ValueId operand : graph.operands(id)) {
      const NodeId weight = graph.producer(operand);
      if (!IsPack(graph, operand) || std::exchange(is_taken[weight], true)) continue;
      const Type& type = graph.type(operand);
      const Shape shared(type.shape.begin() + (is_along_rows ? 1 : 0), type.shape.end());
      kinds[{type.dtype, type.device, type.requires_grad, paths[operand], ToString(shared),
             Matches(context.list_option("group_by"), graph[weight])}]
          .push_back(weight);
    }
    for (const auto& [kind, members] : kinds) {
      if (members.size() > 1) packs.push_back({members, ShapeOf(graph, id, members)});
    }
  }
  return packs;
}

}  // namespace graphopt
