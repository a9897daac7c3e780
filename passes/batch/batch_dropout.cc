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

using Dropouts = std::vector<NodeId>;

// The operand's type may be unknown in one grad mode only: it has a hook, or was written.
const Type& TypeOf(const Graph& graph, NodeId dropout) { return graph.type(graph.result(dropout)); }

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

// One that was inlined from a Function is out of sight in the graph with gradients.
bool IsDrawingDropout(const Graph& graph, NodeId id) {
  const std::string_view name = OpName(graph, id);
  return (name == "dropout" || name == "dropout_") && EffectsOf(graph, id).random &&
         graph[id].label.meta.find("\"inlined_from_function\"") == std::string_view::npos;
}

bool CanBecomeProduct(const Graph& graph, NodeId id, const InputSymbols& symbols) {
  const Type& type = TypeOf(graph, id);
  const auto can_compute = [&](const Size& size) { return symbols.CanCompute(size); };
  if (graph.num_operands(id) > 1 || !type.is_tensor() || !IsFloat(type.dtype) ||
      !std::ranges::all_of(type.shape, can_compute))
    return false;
  // PyTorch hands an empty operand back as it is, so that keeps its gradient under no_grad.
  const bool may_hand_back = graph.type(graph.operand(id, 0)).requires_grad &&
                             !graph[id].mode.grad && !SurelyLessEqual(1, type.numel());
  const bool is_mask = OpName(graph, graph.producer(graph.operand(id, 0))) == "ones";
  return type.numel() != 0 && !may_hand_back && !is_mask;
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
    const Type& type = TypeOf(graph, id);
    const auto [entry, is_new] = indices.try_emplace(
        {depth, NodeCall(graph, id).number("p"), type.dtype, type.device}, siblings.size());
    if (is_new) siblings.emplace_back();
    siblings[entry->second].push_back(id);
  }
  std::erase_if(siblings, [](const Dropouts& each) { return each.size() < 2; });
  return siblings;
}

// Either way the masks lie one after another, each in row-major order, and so are the same.
Args DrawMasks(Rewriter& rewriter, const Dropouts& dropouts) {
  const Graph& graph = rewriter.graph();
  const NodeCall first(graph, dropouts.front());
  const Type& type = TypeOf(graph, dropouts.front());
  const auto draw = [&](const Shape& shape) {
    const Arg ones = rewriter.Emit("ones", {Arg::List(shape), type.dtype, /*layout=*/Arg(),
                                            Named{Named::Kind::kDevice, type.device}});
    return rewriter.Emit("dropout", {ones, first["p"], true});
  };
  const auto shape_of = [&](NodeId id) { return TypeOf(graph, id).shape; };
  Shape shape = type.shape;
  if (std::ranges::all_of(dropouts, [&](NodeId id) { return shape_of(id) == shape; })) {
    shape.insert(shape.begin(), std::ssize(dropouts));
    return rewriter.Emit("unbind.int", {draw(shape), 0}).items();
  }
  Shape lengths;
  Size total;
  for (const NodeId id : dropouts) total += lengths.emplace_back(Product(shape_of(id)));
  Args masks = rewriter.Emit("split_with_sizes", {draw({total}), Arg::List(lengths), 0}).items();
  for (size_t i = 0; i < masks.size(); ++i)
    masks[i] = rewriter.Reshape(masks[i], shape_of(dropouts[i]));
  return masks;
}

Arg ApplyMask(Rewriter& rewriter, NodeId id, const Arg& mask) {
  const Graph& graph = rewriter.graph();
  const Type& type = TypeOf(graph, id);
  const bool is_in_place = OpName(graph, id) == "dropout_";
  std::string_view name = is_in_place ? "mul_.Tensor" : "mul.Tensor";
  Args args = {ToArg(rewriter.Current(graph.operand(id, 0))), mask};
  // A GPU's fused dropout scales in float32, whereas a mask of 16 bits holds the scale rounded.
  if (type.device != "cpu" && ByteWidth(type.dtype) < 4 && !is_in_place) {
    const double kept = 1 - NodeCall(graph, id).number("p");
    name = "native_dropout_backward";
    args = {args[0], rewriter.Emit("ne.Scalar", {mask, 0}), kept == 0 ? 0 : 1 / kept};
  }
  const Op& op = rewriter.ops()[name];
  return graph[id].has_recorded_types ? rewriter.EmitWithType(op, args, type)
                                      : rewriter.Emit(op, args);
}

Outcome Batch(Rewriter& rewriter, const Dropouts& dropouts) {
  const Graph& graph = rewriter.graph();
  const Args masks = DrawMasks(rewriter, dropouts);
  for (size_t i = 0; i < dropouts.size(); ++i) {
    const NodeId id = dropouts[i];
    rewriter.InsertBefore(id);
    rewriter.Replace(graph.result(id), ApplyMask(rewriter, id, masks[i]));
    rewriter.Remove(id);
  }
  const std::string message = fmt::format("{} calls of dropout as one", dropouts.size());
  return ForSiblings(Applied("siblings", message), graph, dropouts);
}

// Those of `siblings` that are worth one draw. The others are reported.
Dropouts Choose(PassContext& context, const Graph& graph, const Dropouts& siblings) {
  if (context.ignores_cost()) return siblings;
  const int64_t limit = MaxElements(TypeOf(graph, siblings[0]), context.target());
  const bool is_blind = IsBlindToSize(context.settings());
  Dropouts chosen, others;
  for (const NodeId id : siblings) {
    const double elements = TypeOf(graph, id).numel().Estimate();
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
  if (siblings.empty() || !restrictions.TakesDevice(TypeOf(graph, siblings[0]).device))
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
      const Type& type = TypeOf(graph, id);
      if (!type.numel().is_constant())
        bounds[graph[id].label.name] = MaxElements(type, *settings.TargetFor(module));
    }
  }
  return bounds;
}

Pass MakeBatchDropout() {
  std::vector<Option> options = Restrictions::Declared();
  options.push_back({"any_size", false, "Take large masks too, though they are slower in one"});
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
