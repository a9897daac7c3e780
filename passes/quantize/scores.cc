#include "passes/quantize/scores.h"

#include <cmath>

#include "passes/quantize/calls.h"

namespace graphopt {
namespace {

// The smallest constant that models mask with.
constexpr double kHuge = 1e4;

bool BringsHugeConstant(const Graph& graph, NodeId id) {
  const std::string_view name = OpName(graph, id), stem = name.substr(0, name.find('.'));
  const bool takes_numbers = stem == "where" || stem == "add" || stem == "sub" || stem == "mul";
  const Call& call = *graph[id].call;
  for (size_t i = 0; i < call.args.size(); ++i) {
    const std::string_view parameter = call.op->schema.parameters[i].name;
    const Arg& arg = call.args[i];
    const bool fills = parameter == "value" || parameter == "fill_value" || parameter == "s";
    const bool is_number = arg.is<Float>() || (arg.is<Size>() && arg.get<Size>().is_constant());
    if ((fills || takes_numbers) && is_number && std::isfinite(ToNumber(arg)) &&
        std::abs(ToNumber(arg)) >= kHuge)
      return true;
  }
  return false;
}

bool IsSoftmax(const Graph& graph, NodeId id) {
  return IsOneOf(graph, id, {"_softmax", "_safe_softmax"});
}

// Spelled out, a softmax starts by subtracting the largest score.
bool TakesScores(const Graph& graph, NodeId id) {
  return IsSoftmax(graph, id) || IsOneOf(graph, id, {"_log_softmax", "logsumexp"}) ||
         (OpName(graph, id) == "sub.Tensor" && graph.num_operands(id) == 2 &&
          OpName(graph, graph.producer(graph.operand(id, 1))) == "amax");
}

}  // namespace

SideTable<ValueId, bool> FindMasked(const Graph& forward) {
  SideTable<ValueId, bool> is_score, is_masked;
  for (const NodeId id : forward.nodes_reversed()) {
    const bool makes_scores =
        KeepsElementsApart(forward, id) &&
        std::ranges::any_of(forward.results(id), [&](ValueId value) { return is_score[value]; });
    if (!makes_scores && !TakesScores(forward, id)) continue;
    for (const ValueId operand : forward.operands(id)) is_score[operand] = true;
  }
  for (const NodeId id : forward.nodes()) {
    const bool passes_on =
        KeepsElementsApart(forward, id) &&
        !IsOneOf(forward, id, {"exp", "sigmoid", "tanh", "sin", "cos"}) &&
        std::ranges::any_of(forward.operands(id), [&](ValueId value) { return is_masked[value]; });
    const bool is_huge =
        passes_on || (forward[id].call != nullptr && BringsHugeConstant(forward, id));
    for (const ValueId result : forward.results(id))
      is_masked[result] = is_huge && IsFloat(forward.type(result).dtype);
  }
  for (const NodeId id : forward.nodes()) {
    for (const ValueId result : forward.results(id)) is_masked[result] |= is_score[result];
  }
  return is_masked;
}

std::optional<int> AxisOfProbabilities(const Graph& forward, ValueId value) {
  NodeId id = forward.producer(value);
  // A `where` gives zeros for a row that is masked out altogether.
  while (IsOneOf(forward, id, {"_to_copy", "clone", "where.self"}))
    id = forward.producer(forward.operand(id, forward.num_operands(id) - 1));
  if (forward.num_results(id) != 1 ||
      forward.type(forward.result(id)).shape != forward.type(value).shape)
    return std::nullopt;
  if (IsSoftmax(forward, id)) return NodeCall(forward, id).axis("dim");
  if (OpName(forward, id) != "div.Tensor" || forward.num_operands(id) != 2) return std::nullopt;
  const NodeId sum = forward.producer(forward.operand(id, 1));
  if (OpName(forward, forward.producer(forward.operand(id, 0))) != "exp" ||
      OpName(forward, sum) != "sum.dim_IntList" ||
      forward.operand(sum, 0) != forward.operand(id, 0))
    return std::nullopt;
  const std::vector<int> axes = NodeCall(forward, sum).axes("dim");
  return axes.size() == 1 ? std::optional(axes.front()) : std::nullopt;
}

}  // namespace graphopt
