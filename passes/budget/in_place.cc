#include "passes/budget/in_place.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "analysis/liveness.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

const Op* InPlaceVariant(const Op& op) {
  static const auto* const kVariants = [] {
    auto* variants = new absl::flat_hash_map<const Op*, const Op*>;
    for (const Op& each : OpTable::BuiltIn().all()) {
      if (each.functional != nullptr) variants->try_emplace(each.functional, &each);
    }
    return variants;
  }();
  const auto found = kVariants->find(&op);
  return found != kVariants->end() ? found->second : nullptr;
}

bool Commutes(const NodeCall& call) {
  const std::string& name = call.op().name;
  return call["other"].is<Ref>() &&
         (name == "mul.Tensor" || (name == "add.Tensor" && call["alpha"] == Arg(1)));
}

// `results` is how many of the output's operands go to the caller, who must get no view.
void RunInPlace(PassContext& context, Unit& unit, size_t results) {
  const Graph& graph = unit.graph;
  Rewriter rewriter(context, unit);
  Storage& storage = unit.facts.storage();
  Liveness liveness(graph);
  SideTable<ValueId, NodeId> last_readers;
  for (const NodeId id : graph.nodes()) {
    for (const ValueId operand : graph.operands(id)) last_readers[storage.Root(operand)] = id;
  }
  SideTable<ValueId, bool> is_result;
  for (const ValueId result : graph.operands(graph.last()) | std::views::take(results))
    is_result[liveness.BaseOf(result)] = true;

  // All is decided first, since each edit makes the analysis more careful.
  std::vector<std::pair<NodeId, uint32_t>> edits;
  for (const NodeId id : graph.nodes()) {
    for (const uint32_t position : OverwritableOperands(graph, id)) {
      const ValueId operand = graph.operand(id, position), root = storage.Root(operand);
      const auto overlaps = [&](ValueId other) {
        return other != operand && storage.Root(other) == root;
      };
      if (last_readers[root] != id || storage.IsHeldByCaller(operand) ||
          is_result[graph.result(id)] ||
          liveness.BytesOfBuffer(operand) != graph.type(operand).bytes() ||
          std::ranges::any_of(graph.operands(id), overlaps))
        continue;
      edits.emplace_back(id, position);
      break;
    }
  }

  for (const auto& [id, position] : edits) {
    rewriter.Try(context.pass(), id, [&, id = id, position = position] {
      Args args = rewriter.ArgumentsOf(id);
      if (position == 1) std::swap(args[0], args[1]);
      const Arg result = rewriter.Emit(*InPlaceVariant(*graph[id].call->op), std::move(args));
      if (&rewriter.tensor(result) != &graph.type(graph.result(id))) return Outcome{};
      rewriter.ReplaceNode(id, result);
      return Applied("in-place", "it writes over an operand that nothing reads later");
    });
  }
}

}  // namespace

absl::InlinedVector<uint32_t, 2> OverwritableOperands(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.call == nullptr || node.has_recorded_types || node.mode.autocast ||
      InPlaceVariant(*node.call->op) == nullptr || !node.call->args.front().is<Ref>())
    return {};
  const NodeCall call(graph, id);
  const Type& result = graph.type(graph.result(id));
  if (!(call.op().is(Trait::kPointwise) || call.op().matmul) || result.requires_grad ||
      !DenseOrder(result))
    return {};
  absl::InlinedVector<uint32_t, 2> positions;
  const uint32_t count = call.has("other") && Commutes(call) ? 2 : 1;
  for (uint32_t position = 0; position < count; ++position) {
    const ValueId operand = graph.operand(id, position);
    const bool is_factor = call.op().matmul && std::ranges::count(graph.operands(id), operand) > 1;
    if (&graph.type(operand) == &result && !is_factor) positions.push_back(position);
  }
  return positions;
}

void RunInPlace(PassContext& context) {
  const Module& module = context.module();
  const size_t results =
      module.graph.num_operands(module.graph.last()) - module.backward->saved.size();
  RunInPlace(context, context.units()[0], results);
  RunInPlace(context, context.units()[1], 0);
}

}  // namespace graphopt
