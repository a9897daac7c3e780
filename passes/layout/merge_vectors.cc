// Concatenates, and hands back, the vectors of all batched groups at once.
//
//   before:  a = cat([b1, b2])        after:  all = cat([b1, b2, g1, g2])
//            g = cat([g1, g2])                a, g = split(all, [...])
//
// The same goes for the splits that feed one `_foreach_copy_`.
//
// Legal:    the vectors are inputs that nothing has yet written, and agree in dtype, device, mode
//           and the outputs that send them gradients.
// Pays:     by the cost model. Biases and statistics are small, so a call costs more than a copy.
// Numerics: bit-exact.
// Cost:     linear.
#include <algorithm>
#include <map>

#include "passes/layout/layout.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// The merged form has two calls of its own.
constexpr size_t kMinCalls = 3;

bool ConcatenatesInputVectors(const Graph& graph, NodeId id) {
  if (!Is(graph, id, Trait::kConcat) || graph[id].has_recorded_types) return false;
  const Type& result = graph.type(graph.result(id));
  return NodeCall(graph, id).axis("dim") == 0 && result.numel().is_constant() &&
         std::ranges::all_of(graph.operands(id), [&](ValueId operand) {
           const Type& type = graph.type(operand);
           return graph[graph.producer(operand)].kind() == NodeKind::kPlaceholder &&
                  type.rank() == 1 && type.dtype == result.dtype &&
                  type.requires_grad == result.requires_grad;
         });
}

// Lists of concats that can all be made where the first is.
std::vector<std::vector<NodeId>> FindConcats(Rewriter& rewriter) {
  const Graph& graph = rewriter.graph();
  std::vector<std::vector<NodeId>> lists;
  if (std::ranges::count_if(std::views::iota(0U, graph.id_limit()), [&](uint32_t index) {
        return !graph.is_erased({index}) && ConcatenatesInputVectors(graph, {index});
      }) < std::ptrdiff_t{kMinCalls}) {
    return lists;
  }
  Storage& storage = rewriter.facts().storage();
  SideTable<ValueId, bool> was_written;
  std::map<std::tuple<DType, std::string_view, bool, GradientPaths::Set>, size_t> open;
  for (const NodeId id : graph.nodes()) {
    for (const uint32_t index : EffectsOf(graph, id).writes)
      was_written[storage.Root(graph.operand(id, index))] = true;
    if (!ConcatenatesInputVectors(graph, id)) continue;
    const ValueId result = graph.result(id);
    const auto is_stale = [&](ValueId operand) { return was_written[storage.Root(operand)]; };
    if (storage.IsWritten(result) || storage.Escapes(result) ||
        std::ranges::any_of(graph.operands(id), is_stale))
      continue;
    const Type& type = graph.type(result);
    const auto [entry, is_new] = open.try_emplace(
        {type.dtype, type.device, type.requires_grad, rewriter.facts().gradient_paths()[result]},
        lists.size());
    const NodeId first = is_new ? id : lists[entry->second].front();
    if (is_new || graph[first].mode != graph[id].mode || !storage.InSameRegion(first, id)) {
      entry->second = lists.size();
      lists.emplace_back();
    }
    lists[entry->second].push_back(id);
  }
  return lists;
}

Outcome MergeConcats(Rewriter& rewriter, const std::vector<NodeId>& concats) {
  const Graph& graph = rewriter.graph();
  const OriginLog& log = rewriter.context().module().origins;
  Args vectors, lengths;
  std::vector<OriginId> owners;  // So that each vector's gradient still leads to its own layer.
  for (const NodeId id : concats) {
    for (uint32_t i = 0; i < graph.num_operands(id); ++i) {
      const OriginId sibling = log.FindSibling(graph[id].label.origin, i, graph.num_operands(id));
      owners.push_back(sibling ? sibling : graph.label(graph.operand(id, i)).origin);
    }
    std::ranges::transform(graph.operands(id), std::back_inserter(vectors), ToArg);
    lengths.emplace_back(graph.type(graph.result(id)).numel());
  }
  rewriter.ConcatenatesSlices(std::move(owners));
  const Arg all = rewriter.Emit("cat", {Arg::List(vectors), 0});
  const Args parts = rewriter.Emit("split_with_sizes", {all, Arg::List(lengths), 0}).items();
  for (size_t i = 0; i < concats.size(); ++i) {
    const ValueId result = graph.result(concats[i]);
    rewriter.Replace(result, rewriter.Reshape(parts[i], graph.type(result).shape));
  }
  return rewriter.RefuseIfUnprofitable().value_or(
      Applied("concats", fmt::format("{} concats as one", concats.size())));
}

Outcome MergeSplits(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  Args args = rewriter.ArgumentsOf(id), lengths;
  std::vector<ValueId> sources;
  for (const Arg& source : args[1].items()) {
    const Type& type = rewriter.tensor(source);
    if (type.rank() != 1 || type.requires_grad ||
        type.dtype != rewriter.tensor(args[1].items()[0]).dtype)
      return {};
    sources.push_back(ToValue(source));
    lengths.emplace_back(type.shape[0]);
  }
  Layout layout(rewriter);
  const std::vector<Layout::Part> parts = layout.Merge(sources, ConcatKind::kCat, 0, id);
  if (parts.size() < 2 ||
      !std::ranges::all_of(parts, [](const auto& part) { return part.view.has_value(); }))
    return {};
  args[1] = rewriter.Emit("split_with_sizes", {layout.Emit(parts, sources, ConcatKind::kCat, 0),
                                               Arg::List(lengths), 0});
  rewriter.ReplaceNode(id, rewriter.Emit(*graph[id].call->op, args));
  return Applied("splits", fmt::format("{} splits as one", parts.size()));
}

void MergeAll(PassContext& context) {
  for (Unit& unit : context.units()) {
    Rewriter rewriter(context, unit);
    for (const std::vector<NodeId>& concats : FindConcats(rewriter)) {
      if (concats.size() >= kMinCalls)
        rewriter.Try(context.pass(), concats.front(),
                     [&] { return MergeConcats(rewriter, concats); });
    }
    rewriter.Sweep([&](NodeId id) {
      if (OpName(unit.graph, id) != "_foreach_copy_") return;
      rewriter.Try(context.pass(), id, [&] { return MergeSplits(rewriter, id); });
    });
  }
}

}  // namespace

Pass MakeMergeVectors() {
  return {.name = "merge_vectors",
          .summary = "Concatenates the biases and statistics of all batched groups in one call",
          .stages = {Stage::kPreGrad},
          .run = MergeAll,
          .needs_normal_form = true};
}

}  // namespace graphopt
