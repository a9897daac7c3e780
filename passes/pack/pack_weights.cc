// Makes one input of the parameters that batching would concatenate on every run.
//
//   before:  graph(x, u @parameter, v @parameter)
//              a = linear(x, u)
//              b = linear(x, v)
//   after:   graph(x, pack @parameter @members("u", "v"))
//              u, v = unbind(reshape(pack))
//              ...
//
// Batching then cancels its concat against those slices. A graph that already has packs keeps its
// layout: where it still has their members too, those are read from the packs.
//
// Legal:    the host stores the weights that way. Nothing writes a member, returns it or gives it a
//           sparse gradient, and all of a pack are frozen or none. The same results reach each of
//           them, so a gradient that was None stays None.
// Pays:     no concat, and one gradient and one update for each pack.
// Numerics: bit-exact.
// Cost:     one more run of the batching engine.
#include "passes/pack/pack_weights.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "passes/pack/plan.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

using Inputs = absl::flat_hash_map<std::string, NodeId>;

Inputs InputsByName(const Graph& graph) {
  Inputs inputs;
  for (NodeId id = graph.first(); graph[id].kind() == NodeKind::kPlaceholder; id = graph.next(id))
    inputs.emplace(graph[id].label.name, id);
  return inputs;
}

void CheckDeclaration(const Graph& graph, const Pack& pack) {
  if (pack.members.size() < graph[pack.declared].syntax->members.size())
    Fail("only some of its members are among the inputs");
  const Type& whole = graph.type(graph.result(pack.declared));
  Size elements = 0;
  for (const NodeId member : pack.members) {
    const Type& part = graph.type(graph.result(member));
    if (!part.is_tensor() || std::tie(part.dtype, part.device, part.requires_grad) !=
                                 std::tie(whole.dtype, whole.device, whole.requires_grad))
      Fail("'{}' differs from it in dtype, device or requires_grad", graph[member].label.name);
    elements += part.numel();
  }
  if (elements != whole.numel()) Fail("its members do not fill it exactly");
}

// The packs that the graph declares, and whose members it still has.
std::vector<Pack> DeclaredPacks(const Graph& graph) {
  const Inputs inputs = InputsByName(graph);
  std::vector<Pack> packs;
  SideTable<NodeId, bool> is_taken;
  for (NodeId id = graph.first(); graph[id].kind() == NodeKind::kPlaceholder; id = graph.next(id)) {
    Pack pack{.shape = graph.type(graph.result(id)).shape, .declared = id};
    for (const std::string& name : graph[id].syntax->members) {
      const auto member = inputs.find(name);
      if (member == inputs.end() || IsPack(graph, graph.result(member->second))) continue;
      if (std::exchange(is_taken[member->second], true))
        Fail("'{}' is packed more than once", name);
      pack.members.push_back(member->second);
    }
    if (pack.members.empty()) continue;
    At([&] { return fmt::format("the pack '{}'", graph[id].label.name); },
       [&] { CheckDeclaration(graph, pack); });
    packs.push_back(std::move(pack));
  }
  return packs;
}

Arg SliceUp(Rewriter& rewriter, ValueId pack, const Types& members) {
  Shape shape = members.front()->shape;
  if (std::ranges::all_of(members, [&](const Type* type) { return type->shape == shape; })) {
    shape.insert(shape.begin(), std::ssize(members));
    return rewriter.Emit("unbind.int", {rewriter.Reshape(ToArg(pack), shape), 0});
  }
  Shape heights;
  for (const Type* type : members) {
    if (type->rank() == 0) Fail("a scalar cannot share a pack with other shapes");
    heights.push_back(type->shape.front());
  }
  shape.front() = std::accumulate(heights.begin(), heights.end(), Size(0));
  return rewriter.Emit("split_with_sizes",
                       {rewriter.Reshape(ToArg(pack), shape), Arg::List(heights), 0});
}

// The pack takes the place of its first member among the inputs.
void Install(Rewriter& rewriter, Graph& graph, const Pack& pack, NodeId body) {
  PassContext& context = rewriter.context();
  Syntax syntax{.kind = NodeKind::kPlaceholder, .role = Role::kParameter};
  Types types;
  for (const NodeId member : pack.members) {
    const std::string_view name = graph[member].label.name;
    if (rewriter.facts().storage().IsWritten(graph.result(member)))
      Fail("the graph may write to '{}'", name);
    if (const NodeId observer = rewriter.facts().storage().OffsetObserver(graph.result(member)))
      Fail("{} may see the offset of '{}' in its storage", rewriter.blame().Call(observer), name);
    if (GetsSparseGradient(graph, graph.result(member))) Fail("'{}' has a sparse gradient", name);
    syntax.members.emplace_back(name);
    types.push_back(&graph.type(graph.result(member)));
  }
  Type type = Type::Tensor(types.front()->dtype, pack.shape, types.front()->device);
  type.requires_grad = types.front()->requires_grad;
  const ValueId packed = rewriter.AddInput(type, pack.members.front());
  graph[graph.producer(packed)].syntax = context.module().pool->Intern(std::move(syntax));

  rewriter.InsertBefore(body, pack.members.front());
  const Arg slices = SliceUp(rewriter, packed, types);
  for (size_t i = 0; i < pack.members.size(); ++i) {
    rewriter.ReplaceNode(pack.members[i], slices.items()[i]);
    rewriter.StandsFor(graph.result(pack.members[i]), ToValue(slices.items()[i]));
  }
  rewriter.ReplacesSlices(pack.members.size());
  if (pack.declared) rewriter.ReplaceNode(pack.declared, ToArg(packed));
  rewriter.Keep(packed);

  const Label first = graph[pack.members.front()].label;
  Outcome outcome = Applied("packed", fmt::format("{} weights as one", pack.members.size()));
  for (const NodeId member : pack.members | std::views::drop(1))
    outcome.others.push_back(graph[member].label.origin);
  rewriter.Commit({context.pass().name, outcome.code});
  context.Report(context.pass(), first, std::move(outcome));
}

void PackWeights(PassContext& context) {
  if (context.module().backward)
    return context.Warn(fmt::format("{} did not run: the graph has its backward", kPackWeights));
  Unit& unit = context.units().front();
  NodeId body = unit.graph.first();
  bool has_layout = false;
  for (; unit.graph[body].kind() == NodeKind::kPlaceholder; body = unit.graph.next(body))
    has_layout |= IsPack(unit.graph, unit.graph.result(body));
  const std::vector<Pack> packs = has_layout ? DeclaredPacks(unit.graph) : PlanPacks(context);
  Rewriter rewriter(context, unit);
  for (const Pack& pack : packs) {
    if (context.is_spent() && !pack.declared) break;
    const std::string first(unit.graph[pack.members.front()].label.name);
    At([&] { return fmt::format("the pack of '{}'", first); },
       [&] { Install(rewriter, unit.graph, pack, body); });
  }
  rewriter.Sweep([](NodeId) {});  // A slice may have other strides than its member had.
}

}  // namespace

Pass MakePackWeights() {
  return {.name = std::string(kPackWeights),
          .summary = "Makes one input of the parameters that batching would concatenate",
          .options = {{"exclude", "", "Patterns of the parameters to leave out, with commas"},
                      {"group_by", "", "Patterns; only parameters that match the same ones mix"}},
          .run = PackWeights,
          .is_opt_in = true,
          .runs_once = true,
          .needs_normal_form = true,
          .runs_when_spent = true};
}

bool DeclarePacks(Module& module, const Module& packed) {
  const Inputs inputs = InputsByName(module.graph);
  const Graph& graph = packed.graph;
  bool has_declared = false;
  for (NodeId id = graph.first(); graph[id].kind() == NodeKind::kPlaceholder; id = graph.next(id)) {
    const Syntax& syntax = *graph[id].syntax;
    if (syntax.members.empty() || !inputs.contains(syntax.members.front())) continue;
    has_declared = true;
    const auto is_this_pack = [&](const auto& input) {
      return module.graph[input.second].syntax->members == syntax.members;
    };
    if (std::ranges::any_of(inputs, is_this_pack)) continue;
    Node pack{.syntax = module.pool->Intern(syntax)};
    pack.label.name = module.pool->Store(graph[id].label.name);
    pack.label.origin = module.origins.Add({.node = pack.label.name});
    Type type = graph.type(graph.result(id));  // A training program's types need no gradients.
    const NodeId member = inputs.at(syntax.members.front());
    type.requires_grad = module.graph.type(module.graph.result(member)).requires_grad;
    module.graph.Insert(pack, {}, {module.pool->Intern(type)}, module.graph.first());
  }
  return has_declared;
}

}  // namespace graphopt
