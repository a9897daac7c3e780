#include "passes/pack/plan.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fnmatch.h>

#include <algorithm>
#include <map>

#include "analysis/node_call.h"
#include "pass/pipeline.h"
#include "passes/passes.h"

namespace graphopt {
namespace {

constexpr std::string_view kTrial =
    "cleanup,contract_products,batch,merge_sums,cleanup,contract_products,cleanup";

// For each of an option's patterns, whether it names the weight or a module that holds it.
std::vector<bool> Matches(const std::string& patterns, const Node& weight) {
  const std::string path(weight.syntax->target.empty() ? weight.label.name : weight.syntax->target);
  std::vector<bool> matches;
  for (const auto part : absl::StrSplit(patterns, ',', absl::SkipWhitespace())) {
    const std::string pattern(absl::StripAsciiWhitespace(part));
    matches.push_back(fnmatch(pattern.c_str(), path.c_str(), 0) == 0 ||
                      fnmatch((pattern + ".*").c_str(), path.c_str(), 0) == 0);
  }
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
         std::ranges::count(Matches(context.option<std::string>("exclude"), node), true) == 0;
}

Module TryBatching(PassContext& context) {
  Module trial = context.module();
  Unit& unit = context.units().front();
  for (const NodeId id : unit.graph.nodes()) {
    if (unit.graph[id].kind() != NodeKind::kPlaceholder) break;
    if (!IsCandidate(context, unit, id)) continue;
    Syntax syntax = *unit.graph[id].syntax;
    syntax.members.emplace_back(unit.graph[id].label.name);
    trial.graph[id].syntax = trial.pool->Intern(std::move(syntax));
  }
  Settings settings = context.settings();
  for (const Pass& pass : BuiltInPasses().passes) {
    if (pass.is_opt_in) settings.Set(pass.name, "false");
  }
  settings.Set("passes", kTrial);
  settings.Set("rewrite_limit", "-1");
  settings.Set("provenance", "false");
  RunPipeline(trial, context.typer().ops(), BuiltInPasses(), settings);
  return trial;
}

Shape ShapeOf(const Graph& graph, NodeId join, const std::vector<NodeId>& members) {
  Shape shape = graph.type(graph.result(members.front())).shape;
  const NodeCall call(graph, join);
  if (OpName(graph, join) == "cat" && call.axis("dim") == 0) {
    for (const NodeId member : members | std::views::drop(1))
      shape.front() += graph.type(graph.result(member)).shape.front();
  } else {
    shape.insert(shape.begin(), std::ssize(members));
  }
  const ValueId joined = graph.result(join);
  if (shape != graph.type(joined).shape || !graph.has_one_use(joined)) return shape;
  const NodeId reader = graph[*graph.uses(joined)].user;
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
  const Module trial = TryBatching(context);
  const Graph& graph = trial.graph;  // Its placeholders have the ids of ours.
  GradientPaths paths(graph);
  std::vector<Pack> packs;
  SideTable<NodeId, bool> is_taken;
  for (const NodeId id : graph.nodes()) {
    const std::string_view name = OpName(graph, id);
    if ((name != "cat" && name != "stack") || graph[id].has_recorded_types) continue;
    const bool joins_rows = name == "cat" && NodeCall(graph, id).axis("dim") == 0;
    // A pack gets one gradient, so a loss must reach all of its members or none.
    using Kind =
        std::tuple<DType, std::string, bool, GradientPaths::Set, std::string, std::vector<bool>>;
    std::map<Kind, std::vector<NodeId>> kinds;
    for (const ValueId operand : graph.operands(id)) {
      const NodeId weight = graph.producer(operand);
      if (!IsPack(graph, operand) || std::exchange(is_taken[weight], true)) continue;
      const Type& type = graph.type(operand);
      const Shape shared(type.shape.begin() + (joins_rows ? 1 : 0), type.shape.end());
      kinds[{type.dtype, type.device, type.requires_grad, paths[operand], ToString(shared),
             Matches(context.option<std::string>("group_by"), graph[weight])}]
          .push_back(weight);
    }
    for (const auto& [kind, members] : kinds) {
      if (members.size() > 1) packs.push_back({members, ShapeOf(graph, id, members)});
    }
  }
  return packs;
}

}  // namespace graphopt
