#include "eval/demands.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "ops/op.h"

namespace graphopt {
namespace {

// All that is safe for an index of unknown reach, and all that a mask needs.
constexpr double kZeroOrOne = 2;

bool IsAny(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, name) > 0;
}

// "div" for `div.Tensor` and `div_.Scalar`.
std::string_view BaseName(const Op& op) {
  const std::string_view name = (op.functional != nullptr ? *op.functional : op).name;
  return name.starts_with("prims.") ? name : name.substr(0, name.find('.'));
}

void Merge(Demand& demand, const Demand& more) {
  demand.fan_in = std::max(demand.fan_in, more.fan_in);
  demand.positive |= more.positive;
  if (more.index_limit > 0 && (demand.index_limit == 0 || more.index_limit < demand.index_limit)) {
    demand.index_limit = more.index_limit;
  }
}

// No longer than whichever axis of `table` an index runs along, unless that has length one.
double IndexLimit(std::string_view op, const Type& table) {
  if (table.rank() == 0) return 1;
  if (op == "embedding") return table.shape[0].Estimate();
  double shortest = 0;
  for (const Size& size : table.shape) {
    if (size != 1 && (shortest == 0 || size.Estimate() < shortest)) shortest = size.Estimate();
  }
  return std::max(shortest, 1.0);
}

// What an op asks of its own operand. `first` is the type of its first one.
Demand OwnDemand(std::string_view op, std::string_view parameter, const Type& operand,
                 const Type& first) {
  if (IsAny(parameter, {"index", "indices", "target"}))
    return {.index_limit = IndexLimit(op, first)};
  if (parameter == "running_var" ||
      (parameter == "self" && IsAny(op, {"sqrt", "rsqrt", "log", "log2", "log1p", "reciprocal"})) ||
      (parameter == "other" && IsAny(op, {"div", "floor_divide", "remainder", "fmod"}))) {
    return {.positive = true};
  }
  if (operand.rank() < 2) return {};
  if (parameter == "weight" && (op == "linear" || op.starts_with("conv"))) {
    return {.fan_in = Product(Shape(operand.shape.begin() + 1, operand.shape.end())).Estimate()};
  }
  if (IsAny(parameter, {"mat2", "batch2"}) || (op == "matmul" && parameter == "other")) {
    return {.fan_in = operand.shape.end()[-2].Estimate()};
  }
  return {};
}

// What an op's result asks of its operand.
Demand InheritedDemand(const Op& op, const Type& operand, const Type& result, Demand demand) {
  const std::string_view name = BaseName(op);
  const bool is_cast = IsAny(name, {"to", "_to_copy", "type_as", "prims.convert_element_type"});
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
    const Call* call = graph[id].call;
    if (call == nullptr || graph.num_operands(id) == 0 || graph.num_results(id) == 0) continue;
    Demand of_results;
    for (const ValueId result : graph.results(id)) Merge(of_results, demands[result]);
    const Type& result = graph.type(graph.result(id));
    const std::vector<Parameter>& parameters = call->op->schema.parameters;
    // A spelling's operands need not be in the schema's order.
    const int table = std::max(call->op->schema.Find("self"), 0);
    const Ref* first = call->args[table].get_if<Ref>();
    const Type& indexed = graph.type(graph.operand(id, first != nullptr ? first->index : 0));
    for (size_t i = 0; i < parameters.size(); ++i) {
      call->args[i].ForEachRef([&](Ref ref) {
        const ValueId operand = graph.operand(id, ref.index);
        const Type& type = graph.type(operand);
        Merge(demands[operand], OwnDemand(BaseName(*call->op), parameters[i].name, type, indexed));
        Merge(demands[operand], InheritedDemand(*call->op, type, result, of_results));
      });
    }
  }
  return demands;
}

}  // namespace graphopt
