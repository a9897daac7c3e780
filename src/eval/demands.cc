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

// "div" for `div.Tensor` and `div_.Scalar`, and "embedding" for `torch.nn.functional.embedding`.
std::string_view BaseName(const Op& op) {
  const std::string_view name = (op.functional != nullptr ? *op.functional : op).name;
  const bool is_aten = op.schema.target.starts_with("aten.");
  return is_aten ? name.substr(0, name.find('.')) : name.substr(name.rfind('.') + 1);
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
  const std::string_view op = BaseName(call.op());
  if (IsAny(parameter, {"index", "indices", "target"}) ||
      (op == "embedding" && parameter == "input")) {
    return {.index_limit = IndexLimit(call)};
  }
  if (parameter == "running_var" ||
      (parameter == "self" && IsAny(op, {"sqrt", "rsqrt", "log", "log2", "log1p", "reciprocal"})) ||
      (parameter == "other" && IsAny(op, {"div", "floor_divide", "remainder", "fmod"}))) {
    return {.positive = true};
  }
  if (parameter == "bias" || (parameter == "self" && IsAny(op, {"addmm", "baddbmm"}))) {
    return {.attenuation = kBiasAttenuation};
  }
  if (operand.rank() < 2) return {};
  if (parameter == "weight" && (op == "linear" || op.starts_with("conv"))) {
    return {.attenuation =
                Product(Shape(operand.shape.begin() + 1, operand.shape.end())).Estimate()};
  }
  if (IsAny(parameter, {"mat2", "batch2"}) || (op == "matmul" && parameter == "other")) {
    return {.attenuation = operand.shape.end()[-2].Estimate()};
  }
  return {};
}

// What an op's result asks of its operand.
Demand InheritedDemand(const Op& op, const Type& operand, const Type& result, Demand demand) {
  const std::string_view name = BaseName(op);
  const bool is_cast = IsAny(name, {"to", "_to_copy", "type_as", "convert_element_type"});
  if (is_cast && !IsFloat(operand.dtype) && CategoryOf(result.dtype) != Category::kInteger) {
    Merge(demand, {.index_limit = kZeroOrOne});
  }
  if (is_cast || op.schema.parameters.front().is_aliased ||
      IsAny(name, {"clone", "cat", "stack"})) {
    return demand;
  }
  return {.positive = demand.positive && name == "add",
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
        Merge(demands[operand], InheritedDemand(call.op(), type, result, of_results));
      });
    }
  }
  return demands;
}

}  // namespace graphopt
