#include "eval/demands.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "analysis/node_call.h"

namespace graphopt {
namespace {

// All that is safe for an index of unknown reach, and all that a mask needs.
constexpr double kZeroOrOne = 2;
// Biases as large as the activations would soon make all rows of a batch alike.
constexpr double kBiasAttenuation = 16;

bool IsAny(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

void Merge(Demand& demand, const Demand& more) {
  demand.attenuation = std::max(demand.attenuation, more.attenuation);
  demand.positive |= more.positive;
  if (more.index_limit > 0 && (demand.index_limit == 0 || more.index_limit < demand.index_limit)) {
    demand.index_limit = more.index_limit;
  }
}

// No longer than whichever axis a call's index runs along, unless that has length one.
double IndexLimit(const Invocation& call) {
  if (call.is_tensor("weight") && call.tensor("weight").rank() == 2) {
    return call.tensor("weight").shape[0].Estimate();
  }
  if (!call.is_tensor("self")) return kZeroOrOne;
  double shortest = 0;
  for (const Size& size : call.tensor("self").shape) {
    if (size != 1 && (shortest == 0 || size.Estimate() < shortest)) shortest = size.Estimate();
  }
  return std::max(shortest, 1.0);
}

// What a call asks of its own operand.
Demand OwnDemand(const Invocation& call, std::string_view parameter, const Type& operand) {
  const Op& op = call.op();
  if (IsAny(parameter, {"index", "indices", "target"}) ||
      op.HasRole(parameter, OperandRole::kIndex))
    return {.index_limit = IndexLimit(call)};
  if (parameter == "running_var" || op.HasRole(parameter, OperandRole::kPositive))
    return {.positive = true};
  if (parameter == "bias" || (op.matmul && op.HasRole(parameter, OperandRole::kAddend)))
    return {.attenuation = kBiasAttenuation};
  if (operand.rank() < 2) return {};
  if (parameter == "weight" && (op.matmul || op.is(Trait::kConvolution)))
    return {.attenuation =
                Product(Shape(operand.shape.begin() + 1, operand.shape.end())).Estimate()};
  if (parameter == "mat2" || (op.matmul && parameter == op.matmul->right))
    return {.attenuation = operand.shape.end()[-2].Estimate()};
  return {};
}

// What an op's result asks of its operand.
Demand InheritedDemand(const Op& op, std::string_view parameter, const Type& operand,
                       const Type& result, Demand demand) {
  const bool is_cast = op.is(Trait::kCast);
  if (is_cast && !IsFloat(operand.dtype) && CategoryOf(result.dtype) != Category::kInteger) {
    Merge(demand, {.index_limit = kZeroOrOne});
  }
  if (is_cast || op.schema.parameters.front().is_aliased || op.is(Trait::kCopy) ||
      op.is(Trait::kConcat)) {
    return demand;
  }
  return {.positive = demand.positive && op.HasRole(parameter, OperandRole::kAddend),
          .index_limit = std::min(demand.index_limit, kZeroOrOne)};
}

}  // namespace

SideTable<ValueId, Demand> FindDemands(const Graph& graph) {
  SideTable<ValueId, Demand> demands;
  for (const NodeId id : graph.nodes_reversed()) {
    if (graph[id].call == nullptr || graph.num_results(id) == 0) continue;
    Demand of_results;
    for (const ValueId result : graph.results(id)) Merge(of_results, demands[result]);
    const Type& result = graph.type(graph.result(id));
    const NodeCall call(graph, id);
    for (const Parameter& parameter : call.op().schema.parameters) {
      call[parameter.name].ForEachRef([&](Ref ref) {
        const ValueId operand = call.value(ref);
        const Type& type = graph.type(operand);
        Merge(demands[operand], OwnDemand(call, parameter.name, type));
        Merge(demands[operand],
              InheritedDemand(call.op(), parameter.name, type, result, of_results));
      });
    }
  }
  return demands;
}

}  // namespace graphopt
