// Draws the masks of sibling dropouts in one call.
//
//   before:  a = dropout(x, p)        after:  u, v = unbind(dropout(ones([2, ...]), p), 0)
//            b = dropout(y, p)                a = mul(x, u)
//                                             b = mul(y, v)
//
// Checkpointing runs a module with and without gradients, and counts on one seed giving both runs
// the same masks. So this pass comes first and only once, and looks at nothing that differs between
// their graphs: not at grad mode, gradients, strides, costs or the tuning table, nor at which sizes
// are symbolic. The multiplies are ordinary pointwise ops, which the engine batches or not.
//
// Legal:    siblings agree in rate, dtype and device, and in how many dropouts their operands have
//           been through. No unknown op, which might set the seed, stands between them.
// Pays:     for four or more that are small enough for their time to be overhead.
// Numerics: resampling.
// Cost:     linear.
#include "passes/batch/batch_dropout.h"

#include <algorithm>
#include <array>
#include <tuple>

#include "ops/op_table.h"
#include "passes/batch/dropout_masks.h"
#include "passes/batch/refusals.h"
#include "passes/batch/restrictions.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// Measured on a CPU with the multiplies left apart, one draw wins from four siblings on, and up to
// 32 KB each: as long as this many passes over a mask take no longer than a call.
constexpr size_t kMinSiblings = 4;
constexpr double kPassesOverMask = 4;
// On a GPU a mask is saved in its operand's dtype, where eager saves a byte for each element.
constexpr double kMaxMaskBytes = 2 << 20;

// Dynamo records these only where there are gradients, and inlines a Function's forward elsewhere.
constexpr auto kAutogradOnly = std::to_array<std::string_view>(
    {"autograd_function_apply", "register_hook", "retain_grad", "requires_grad_"});

bool IsBlindToSize(const Settings& settings) {
  return settings.Get<bool>("batch_dropout.any_size") ||
         settings.Get<std::string>("profit") == "always";
}

int64_t MaxElements(const Type& type, const Target& target) {
  const double bytes = target.call_seconds * target.cache_bytes_per_second / kPassesOverMask;
  return static_cast<int64_t>(std::min(bytes, kMaxMaskBytes) / ByteWidth(type.dtype));
}

bool HasBarrier(const Graph& graph) {
  for (const NodeId id : graph.nodes()) {
    if (EffectsOf(graph, id).barrier) return true;
  }
  return false;
}

bool MaySetSeed(const Graph& graph, NodeId id) {
  if (!EffectsOf(graph, id).barrier) return false;
  const auto is_target = [&](std::string_view name) {
    return TargetOf(graph[id]).find(name) != std::string_view::npos;
  };
  if (std::ranges::none_of(kAutogradOnly, is_target)) return true;
  if (graph.num_operands(id) == 0) return false;
  const Node& callee = graph[graph.producer(graph.operand(id, 0))];
  if (callee.kind() != NodeKind::kGetAttr) return false;
  const auto body =
      std::ranges::find(graph.subgraphs, callee.syntax->target, &Graph::Subgraph::name);
  return body != graph.subgraphs.end() && HasBarrier(body->graph);
}

// Each list is in the graph's order, and holds two or more. Shapes play no part, since sizes that
// are equal in one graph may be separate symbols in the next.
std::vector<Dropouts> FindSiblings(const Graph& graph) {
  const InputSymbols symbols(graph);
  std::vector<Dropouts> siblings;
  std::map<std::tuple<uint32_t, double, DType, std::string_view>, size_t> indices;
  SideTable<NodeId, uint32_t> depths;  // The most dropouts on a path of tensors that ends there.
  for (const NodeId id : graph.nodes()) {
    uint32_t depth = 0;
    for (const ValueId operand : graph.operands(id)) {
      const Type& type = graph.type(operand);
      if (type.is_tensor() || type.kind == Type::Kind::kUnknown)
        depth = std::max(depth, depths[graph.producer(operand)]);
    }
    const bool draws = IsDrawingDropout(graph, id);
    depths[id] = depth + (draws ? 1 : 0);
    if (MaySetSeed(graph, id)) indices.clear();
    if (!draws || !CanBecomeProduct(graph, id, symbols)) continue;
    const Type& type = MaskTypeOf(graph, id);
    const auto [entry, is_new] = indices.try_emplace(
        {depth, NodeCall(graph, id).number("p"), type.dtype, type.device}, siblings.size());
    if (is_new) siblings.emplace_back();
    siblings[entry->second].push_back(id);
  }
  std::erase_if(siblings, [](const Dropouts& each) { return each.size() < 2; });
  return siblings;
}

Outcome Batch(Rewriter& rewriter, const Dropouts& dropouts) {
  const Graph& graph = rewriter.graph();
  DrawMasksApart(rewriter, dropouts);
  const std::string message = fmt::format("{} calls of dropout as one", dropouts.size());
  return ForSiblings(Applied("siblings", message), graph, dropouts);
}

// Those of `siblings` that are worth one draw. The others are reported.
Dropouts Choose(PassContext& context, const Graph& graph, const Dropouts& siblings) {
  if (context.ignores_cost()) return siblings;
  const int64_t limit = MaxElements(MaskTypeOf(graph, siblings[0]), context.target());
  const bool is_blind = IsBlindToSize(context.settings());
  Dropouts chosen, others;
  for (const NodeId id : siblings) {
    const double elements = MaskTypeOf(graph, id).numel().Estimate();
    (is_blind || elements <= static_cast<double>(limit) ? chosen : others).push_back(id);
  }
  if (chosen.size() < kMinSiblings) {
    chosen.clear();
    others = siblings;
  }
  if (!others.empty()) {
    const std::string reason = fmt::format(
        "one draw pays for {} or more masks of at most {} elements each", kMinSiblings, limit);
    const Outcome refusal = NotBatched(kUnprofitable.code, siblings.size() - 1, reason);
    context.Report(context.pass(), graph[others.front()].label,
                   ForSiblings(refusal, graph, others));
  }
  return chosen;
}

// The groups that the user's options leave of them.
std::vector<Dropouts> Restrict(const Restrictions& restrictions, const Graph& graph,
                               const Dropouts& siblings) {
  std::vector<Dropouts> groups;
  if (siblings.empty() || !restrictions.TakesDevice(MaskTypeOf(graph, siblings[0]).device))
    return groups;
  std::map<std::vector<std::string_view>, Dropouts> alike;
  for (const NodeId id : siblings) {
    Dropouts& group = alike[restrictions.SurroundingsOf(graph, id)];
    group.push_back(id);
    if (group.size() == restrictions.max_siblings) groups.push_back(std::exchange(group, {}));
  }
  for (const auto& [surroundings, group] : alike) groups.push_back(group);
  const size_t least = std::max<size_t>(restrictions.min_siblings, 2);
  std::erase_if(groups, [&](const Dropouts& group) { return group.size() < least; });
  return groups;
}

void BatchAll(PassContext& context) {
  const Restrictions restrictions(context, context.pass());
  for (Unit& unit : context.units()) {
    absl::flat_hash_map<NodeId, Dropouts> starting_at;
    for (const Dropouts& siblings : FindSiblings(unit.graph)) {
      const Dropouts chosen = Choose(context, unit.graph, siblings);
      for (const Dropouts& group : Restrict(restrictions, unit.graph, chosen))
        starting_at[group.front()] = group;
    }
    if (starting_at.empty()) continue;
    Rewriter rewriter(context, unit);
    rewriter.Sweep([&](NodeId id) {
      if (const auto found = starting_at.find(id); found != starting_at.end())
        rewriter.Try(context.pass(), id, [&] { return Batch(rewriter, found->second); });
    });
  }
}

}  // namespace

std::map<std::string_view, int64_t> FindSizeBounds(const Module& module, const Settings& settings) {
  std::map<std::string_view, int64_t> bounds;
  if (IsBlindToSize(settings)) return bounds;
  const Graph& graph = module.graph;
  for (const Dropouts& siblings : FindSiblings(graph)) {
    if (siblings.size() < kMinSiblings) continue;
    for (const NodeId id : siblings) {
      const Type& type = MaskTypeOf(graph, id);
      if (!type.numel().is_constant())
        bounds[graph[id].label.name] = MaxElements(type, *settings.TargetFor(module));
    }
  }
  return bounds;
}

Pass MakeBatchDropout() {
  std::vector<Option> options = Restrictions::Declared();
  options.push_back({"any_size", false, "Batch large masks too, though that is slower"});
  return {.name = std::string(kBatchDropout),
          .summary = "Draws the masks of sibling dropouts in one call",
          .stages = {Stage::kPreGrad},
          .numerics = Numerics::kResampling,
          .options = std::move(options),
          .run = BatchAll,
          .kind = Pass::Kind::kBatching,
          .runs_once = true};
}

}  // namespace graphopt
