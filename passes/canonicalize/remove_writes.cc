// Turns writes that nobody else can see into calls that return new tensors, which can be batched.
//
//   before:  h = linear(x, w)                    after:  h = linear(x, w)
//            y = relu_(h)                                y = relu(h)
//            out = zeros([n, 2, 4])                      out = stack([y, z], 1)
//            copy_(select(out, 1, 0), y)
//            copy_(select(out, 1, 1), z)
//
// Legal:    the graph made the storage, and no other view of it outlives the write. A buffer is
//           filled once all over, before anything reads it.
// Pays:     only through batching, so a tensor too large for that keeps its write.
// Numerics: bit-exact.
// Cost:     linear.
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <queue>

#include "analysis/recorded_types.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// A group needs room for several such tensors in the cache.
constexpr double kShareOfCache = 1.0 / 16;
constexpr int kMaxViews = 8;

// Whether its one result is storage of its own, which nothing else has seen yet.
bool MakesFreshTensor(const Graph& graph, NodeId id) {
  if (graph[id].call == nullptr || graph.num_results(id) != 1) return false;
  const Effects effects = EffectsOf(graph, id);
  return effects.aliases.empty() && !effects.barrier;
}

// Whether all that read `value`, other than `next`, are done with its storage before `write`.
bool IsHandedOn(const Graph& graph, ValueId value, NodeId next, NodeId write) {
  for (const Graph::UseId use : graph.uses(value)) {
    const NodeId user = graph[use].user;
    if (user == next) continue;
    const Effects effects = EffectsOf(graph, user);
    if (!graph.Precedes(user, write) || effects.barrier || !effects.aliases.empty()) return false;
  }
  return true;
}

// Whether only the write's own result can show what it does.
bool IsUnseen(const Graph& graph, NodeId write) {
  NodeId next = write;
  for (int views = 0; views <= kMaxViews; ++views) {
    const ValueId value = graph.operand(next, 0);
    if (!IsHandedOn(graph, value, next, write)) return false;
    next = graph.producer(value);
    if (MakesFreshTensor(graph, next)) return true;
    if (graph[next].call == nullptr || graph.num_results(next) != 1) return false;
    const Effects effects = EffectsOf(graph, next);
    if (!effects.is_pure() || effects.aliases.size() != 1 || effects.aliases[0] != 0) return false;
    // From a part, `as_strided` could reach the rest.
    if (graph.type(graph.operand(next, 0)).numel() != graph.type(value).numel()) return false;
  }
  return false;
}

// As after the statement `h.relu_()`, where later code goes on reading `h`.
bool IsFirstUser(const Graph& graph, NodeId write) {
  const ValueId target = graph.operand(write, 0);
  for (const Graph::UseId use : graph.uses(target)) {
    if (graph.Precedes(graph[use].user, write)) return false;
  }
  return MakesFreshTensor(graph, graph.producer(target));
}

bool HasFunctionalForm(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const Op* functional = graph[id].call != nullptr ? graph[id].call->op->functional : nullptr;
  if (functional == nullptr || !functional->is(Trait::kPointwise) ||
      !graph[id].call->args[0].is<Ref>())
    return false;
  const Type& type = graph.type(graph.operand(id, 0));
  const PassContext& context = rewriter.context();
  const bool is_small = type.bytes() <= context.target().cache_bytes * kShareOfCache;
  // Under no_grad the tensor would keep its history, which a new one cannot.
  return type.is_tensor() && (is_small || context.ignores_cost()) &&
         (graph[id].mode.grad || !(type.requires_grad || graph[id].has_recorded_types));
}

// The values that are one tensor: a write's target, and the results of the writes to it.
using Names = absl::flat_hash_set<ValueId>;

Arg EmitFunctional(Rewriter& rewriter, NodeId write, const Names& names, const Arg& contents) {
  const Node node = rewriter.graph()[write];
  const Op& functional = *node.call->op->functional;
  Args args = rewriter.ArgumentsOf(write);
  for (Arg& arg : args)
    arg.ReplaceRefs([&](Ref ref) { return names.contains(ToValue(ref)) ? contents : ref; });
  rewriter.InsertBefore(write);
  return functional.normal_form
             ? functional.normal_form(rewriter, {functional, args, rewriter, node.mode})
             : rewriter.Emit(functional, args);
}

// Takes all the writes that come before anything else reads the tensor. One at a time, each would
// hand the same long list of users on to the next.
Outcome WriteRunOutOfPlace(Rewriter& rewriter, NodeId first) {
  const Graph& graph = rewriter.graph();
  const ValueId target = graph.operand(first, 0);
  const Type& type = graph.type(target);
  const NodeId maker = graph.producer(target);
  // A duplicate takes over the first write's own use, so that all the others can move.
  rewriter.InsertBefore(maker);
  Arg contents = rewriter.Emit(*graph[maker].call->op, rewriter.ArgumentsOf(maker));

  const auto is_later = [&](NodeId a, NodeId b) { return graph.Precedes(b, a); };
  std::priority_queue<NodeId, std::vector<NodeId>, decltype(is_later)> users(is_later);
  Names names;
  const auto add_name = [&](ValueId value) {
    names.insert(value);
    for (const Graph::UseId use : graph.uses(value)) users.push(graph[use].user);
  };
  std::vector<std::pair<NodeId, Arg>> writes;
  for (add_name(target); !users.empty();) {
    const NodeId id = users.top();
    while (!users.empty() && users.top() == id) users.pop();
    if (!HasFunctionalForm(rewriter, id) || !names.contains(graph.operand(id, 0))) break;
    if (!graph[id].mode.grad && rewriter.tensor(contents).requires_grad) break;
    const Arg computed = EmitFunctional(rewriter, id, names, contents);
    const bool keeps_strides = SameStrides(rewriter.tensor(computed), type);
    if (rewriter.tensor(computed).dtype != type.dtype || (!keeps_strides && id != first)) break;
    writes.emplace_back(id, contents = computed);
    if (!keeps_strides) break;  // It may need a copy, which all the names must share.
    add_name(graph.result(id));
  }
  if (writes.empty()) return {};

  const ValueId last = graph.result(writes.back().first);
  rewriter.InsertBefore(writes.back().first);
  rewriter.ReplaceWithFresh(last, contents);
  for (const auto& [write, computed] : writes) {
    rewriter.Remove(write);
    if (writes.size() > 1) rewriter.CreditAlone(ToValue(computed), graph[write].label.origin);
    if (graph.result(write) != last) rewriter.ReplaceUses(graph.result(write), contents);
  }
  rewriter.ReplaceWithFresh(target, ToArg(rewriter.Current(last)));
  rewriter.Remove(maker);
  return Applied("out-of-place");
}

// Once a write to a value stays, so do the later ones, which `is_stuck` saves from finding out.
Outcome WriteOutOfPlace(Rewriter& rewriter, NodeId id, SideTable<ValueId, bool>& is_stuck) {
  if (!HasFunctionalForm(rewriter, id)) return {};
  const Graph& graph = rewriter.graph();
  const ValueId target = graph.operand(id, 0);
  if (std::exchange(is_stuck[target], true)) return {};
  if (!IsUnseen(graph, id))
    return IsFirstUser(graph, id) ? WriteRunOutOfPlace(rewriter, id) : Outcome();
  const Arg computed = EmitFunctional(rewriter, id, {}, {});
  if (rewriter.tensor(computed).dtype != graph.type(target).dtype) return {};
  rewriter.ReplaceWithFresh(graph.result(id), computed);
  rewriter.Remove(id);
  return Applied("out-of-place");
}

// A `copy_` into a select or a slice of a buffer, and nothing more.
struct Fill {
  NodeId view, copy;
  int axis;
  bool drops_axis;
  int64_t start, length;
};

std::optional<Fill> AsFill(const Graph& graph, NodeId view) {
  const std::string_view name = OpName(graph, view);
  if ((name != "select.int" && name != "slice.Tensor") || !graph.has_one_use(graph.result(view)))
    return std::nullopt;
  const Use use = graph[*graph.uses(graph.result(view))];
  if (OpName(graph, use.user) != "copy_" || use.operand != 0 || graph.is_used(use.user))
    return std::nullopt;
  const NodeCall call(graph, view);
  const int axis = call.axis("dim");
  const bool drops_axis = name == "select.int";
  const char* bound = drops_axis ? "index" : "start";
  const Size size = call.input().shape[axis], start = call.has(bound) ? call.size(bound) : 0;
  if (!size.is_constant() || !start.is_constant() || (!drops_axis && call.size("step") != 1))
    return std::nullopt;
  return Fill{view,
              use.user,
              axis,
              drops_axis,
              start.constant() + (start.constant() < 0 ? size.constant() : 0),
              drops_axis ? 1 : graph.type(graph.result(view)).shape[axis].constant()};
}

// The fills that cover the buffer, in its order, if they come before all its other users.
std::vector<Fill> FindFills(const Graph& graph, ValueId buffer) {
  std::vector<NodeId> users;
  for (const Graph::UseId use : graph.uses(buffer)) users.push_back(graph[use].user);
  std::ranges::sort(users, [&](NodeId a, NodeId b) { return graph.Precedes(a, b); });
  std::vector<Fill> fills;
  int64_t covered = 0;
  for (const NodeId user : users) {
    const std::optional<Fill> fill = AsFill(graph, user);
    if (!fill || (!fills.empty() && fill->axis != fills[0].axis)) return {};
    fills.push_back(*fill);
    covered += fill->length;
    if (covered >= graph.type(buffer).shape[fill->axis].constant()) break;
  }
  const auto is_early = [&](const Fill& fill) {
    return fills.size() == users.size() || graph.Precedes(fill.copy, users[fills.size()]);
  };
  if (fills.size() < 2 || !std::ranges::all_of(fills, is_early)) return {};
  std::ranges::stable_sort(fills, {}, &Fill::start);
  int64_t end = 0;
  for (const Fill& fill : fills) {
    if (std::exchange(end, end + fill.length) != fill.start) return {};
  }
  return graph.type(buffer).shape[fills[0].axis] == end ? fills : std::vector<Fill>();
}

Outcome FillAsConcat(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  if (graph.num_uses(id) < 2 || !MakesFreshTensor(graph, id)) return {};
  const ValueId buffer = graph.result(id);
  const Type& type = graph.type(buffer);
  // A maker that reads data could raise, draw, or get a gradient of zeros, so it must stay.
  if (!type.is_tensor() || !IsRemovable(graph, id) ||
      (!Is(graph, id, Trait::kReadsOnlyShape) && graph.num_operands(id) > 0) ||
      !rewriter.facts().storage().IsWritten(buffer))
    return {};
  const std::vector<Fill> fills = FindFills(graph, buffer);
  if (fills.empty()) return {};

  const NodeId last =
      std::ranges::max(
          fills, [&](NodeId a, NodeId b) { return graph.Precedes(a, b); }, &Fill::copy)
          .copy;
  const bool stacks = std::ranges::all_of(fills, &Fill::drops_axis);
  Storage& storage = rewriter.facts().storage();
  rewriter.InsertBefore(last);
  Args parts;
  for (const Fill& fill : fills) {
    const ValueId source = graph.operand(fill.copy, 1);
    if (graph[fill.copy].mode != graph[last].mode || graph[fill.view].mode != graph[last].mode ||
        graph.type(source).device != type.device)
      return {};
    if (storage.IsWrittenAfter(source, fill.copy))
      return Missed(kOperandWritten, "the buffer stays: a part is {}",
                    rewriter.blame().Write(source));
    if (!storage.InSameRegion(fill.copy, last))
      return Missed(kOperandWritten, "the buffer stays: a part is {}",
                    rewriter.blame().Barrier(fill.copy, last));
    const Arg part = rewriter.Expand(rewriter.Cast(ToArg(source), type.dtype),
                                     graph.type(graph.result(fill.view)).shape);
    parts.push_back(fill.drops_axis && !stacks ? rewriter.Emit("unsqueeze", {part, fill.axis})
                                               : part);
    rewriter.Remove(fill.copy);
  }
  rewriter.ReplaceWithFresh(
      buffer, rewriter.Emit(stacks ? "stack" : "cat", {Arg::List(parts), fills[0].axis}));
  return Applied("filled-buffer", fmt::format("{} writes as one concat", fills.size()));
}

bool HasWrites(const Graph& graph) {
  for (const NodeId id : graph.nodes()) {
    if (graph[id].call != nullptr && graph[id].call->op->functional != nullptr) return true;
  }
  return false;
}

void RemoveAll(PassContext& context) {
  for (Unit& unit : context.units()) {
    if (!HasWrites(unit.graph)) continue;
    SideTable<ValueId, bool> is_stuck;
    const Rule out_of_place = [&](Rewriter& rewriter, NodeId id) {
      return WriteOutOfPlace(rewriter, id, is_stuck);
    };
    for (const Rule& rule : {out_of_place, Rule(FillAsConcat)}) {
      Rewriter rewriter(context, unit);
      rewriter.RevealGradients();
      rewriter.Sweep(
          [&](NodeId id) { rewriter.Try(context.pass(), id, [&] { return rule(rewriter, id); }); });
      unit.facts.Clear();
    }
    if (unit.edits > 0) ReviewUnreliableTypes(unit.graph, context.typer());
  }
}

}  // namespace

Pass MakeRemoveWrites() {
  return {
      .name = "remove_writes",
      .summary = "Turns in-place ops and filled buffers that nothing else sees into new tensors",
      .stages = {Stage::kPreGrad},
      .run = RemoveAll,
      .needs_normal_form = true};
}

}  // namespace graphopt
