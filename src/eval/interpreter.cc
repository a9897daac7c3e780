#include "eval/interpreter.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <stdexcept>

#include "analysis/node_call.h"
#include "eval/precision.h"
#include "eval/stored_values.h"

namespace graphopt {
namespace {

// The values that are still to be used, so that memory follows the widest point of a graph.
class LiveValues {
 public:
  explicit LiveValues(const Graph& graph) : graph_(graph) {}

  void Define(ValueId id, Value value) {
    size_t uses = 0;
    for ([[maybe_unused]] const Graph::UseId use : graph_.uses(id)) ++uses;
    if (uses > 0) live_[id] = {std::move(value), uses};
  }

  Value Use(ValueId id) {
    Live& live = live_.at(id);
    return --live.uses > 0 ? live.value : std::move(live_.extract(id).mapped().value);
  }

 private:
  struct Live {
    Value value;
    size_t uses = 0;
  };
  const Graph& graph_;
  absl::flat_hash_map<ValueId, Live> live_;
};

}  // namespace

Returned Interpreter::Run(const Graph& graph, const Inputs& inputs) {
  LiveValues live(graph);
  const std::vector<NodeId> placeholders = Placeholders(graph);
  const auto define = [&](ValueId id, Value value) {
    sizes_.Learn(graph.type(id), value.type);
    live.Define(id, std::move(value));
  };
  for (size_t i = 0; i < placeholders.size(); ++i) {
    for (const ValueId result : graph.results(placeholders[i])) {
      define(result, inputs.placeholders[i]);
    }
  }
  for (const NodeId id : graph.nodes()) {
    const NodeKind kind = graph[id].kind();
    if (kind == NodeKind::kPlaceholder) continue;
    std::vector<Value> operands;
    for (const ValueId operand : graph.operands(id)) operands.push_back(Current(live.Use(operand)));
    if (kind == NodeKind::kOutput) return Return(*graph[id].syntax, std::move(operands));
    std::vector<Value> results =
        kind == NodeKind::kGetAttr
            ? std::vector(graph.num_results(id), ReadAttribute(graph, id, inputs))
            : RunCall(graph, id, operands);
    for (uint32_t i = 0; i < graph.num_results(id); ++i) {
      define(graph.result(id, i), std::move(results[i]));
    }
  }
  throw std::logic_error("a graph has no output");
}

Value Interpreter::Current(Value value) const {
  const auto found = writes_.find(value.tensor.storage);
  if (found == writes_.end()) return value;
  if (found->second.gap) return {.gap = found->second.gap, .may_share = {value.tensor.storage}};
  value.precision.tolerance = std::max(value.precision.tolerance, found->second.tolerance);
  value.precision.fp8_matmuls = std::max(value.precision.fp8_matmuls, found->second.fp8_matmuls);
  value.type.requires_grad |= found->second.gained_gradient.contains(value.history);
  return value;
}

Value Interpreter::ReadAttribute(const Graph& graph, NodeId id, const Inputs& inputs) const {
  const Syntax& syntax = *graph[id].syntax;
  if (const auto found = inputs.attributes.find(syntax.target);
      !syntax.value && found != inputs.attributes.end()) {
    return found->second;
  }
  try {
    if (!syntax.value || !graph.type(graph.result(id)).is_tensor()) GiveUp("it has no value");
    return ToValue(*syntax.value, sizes_.Resolve(graph.type(graph.result(id))));
  } catch (const Error& error) {
    return Value::Unknown(
        fmt::format("{} gets no data: {}", DescribeNode(module_, graph[id].label), error.what()));
  }
}

Returned Interpreter::Return(const Syntax& output, std::vector<Value> operands) const {
  Returned returned{.structure = Arg::List(output.args), .operands = std::move(operands)};
  returned.structure.ForEachLeaf([&](Arg& leaf) {
    try {
      returned.leaves.push_back(leaf.is<Ref>() ? returned.operands[leaf.get<Ref>().index]
                                               : Value::Of(sizes_.Resolve(leaf)));
    } catch (const Error& error) {
      returned.leaves.push_back(Value::Unknown(error.what()));
    }
    leaf = Arg();
  });
  return returned;
}

std::vector<Value> Interpreter::RunCall(const Graph& graph, NodeId id,
                                        const std::vector<Value>& operands) {
  const Node& node = graph[id];
  const Effects effects = EffectsOf(graph, id);
  std::shared_ptr<const Gap> gap = effects.random ? missed_draw_ : nullptr;
  for (const Value& operand : operands) gap = gap ? gap : operand.gap;
  const auto open_gap = [&](Gap::Kind kind, std::string_view verb, const char* cause) {
    gap = std::make_shared<Gap>(
        Gap{kind, fmt::format("{} {}: {}", DescribeNode(module_, node.label), verb, cause)});
    if (kind != Gap::Kind::kUnknown || !effects.is_pure()) lasting_gaps_.push_back(gap);
  };
  try {
    if (!gap) return Evaluate(graph, id, operands, effects);
  } catch (const Invalid& error) {
    const bool blames_data = node.call->op->is(Trait::kChecksData) || effects.ordered;
    open_gap(blames_data ? Gap::Kind::kBadData : Gap::Kind::kBadSizes, "raises", error.what());
  } catch (const Undecided& error) {
    open_gap(Gap::Kind::kUnknown, "cannot be evaluated", error.what());
  } catch (const std::out_of_range&) {
    open_gap(Gap::Kind::kUnknown, "cannot be evaluated", "it reaches outside a tensor's storage");
  }
  return std::vector(graph.num_results(id), Skip(gap, operands, effects));
}

std::vector<Value> Interpreter::Evaluate(const Graph& graph, NodeId id,
                                         const std::vector<Value>& operands,
                                         const Effects& effects) {
  const Node& node = graph[id];
  if (node.call == nullptr) GiveUp("this call of {} is unknown", node.syntax->target);
  const Op& op = *node.call->op;
  if (op.schema.returns_tuple && !node.returns_tuple) GiveUp("its results cannot be counted");
  Args args;
  for (const Arg& arg : node.call->args) args.push_back(sizes_.Resolve(arg));
  std::vector<Value> results = machine_.Run(op, std::move(args), operands, node.mode);
  if (results.size() != graph.num_results(id)) {
    Fail("it has {} results, not {}", results.size(), graph.num_results(id));
  }
  for (Value& result : results) {
    result.precision = PrecisionOf(op, operands, result);
    if (!effects.aliases.empty()) {
      result.history =
          op.differentiable_results == 0 ? ++histories_ : operands[effects.aliases[0]].history;
    }
    if (jitter_ != nullptr && effects.aliases.size() == effects.writes.size())
      jitter_->ShakeResult(result.tensor);
    if (jitter_ != nullptr && op.matmul && op.matmul->transposes_right &&
        !result.type.requires_grad)
      jitter_->ShakeLinear(result.tensor);
  }
  const auto requires_grad = [](const Value& value) { return value.type.requires_grad; };
  // A write that returns nothing, as `x[i] = y` does, has only its operands to go by.
  const bool writes_gradient =
      op.functional != nullptr
          ? results[0].type.requires_grad
          : std::ranges::none_of(results,
                                 [](const Value& value) { return value.type.is_tensor(); }) &&
                node.mode.grad && std::ranges::any_of(operands, requires_grad);
  for (const uint32_t written : effects.writes) {
    if (!operands[written].type.is_tensor()) continue;
    Writes& writes = writes_[operands[written].tensor.storage];
    const Precision precision = PrecisionOf(op, operands, operands[written]);
    writes.tolerance = std::max(writes.tolerance, precision.tolerance);
    writes.fp8_matmuls = std::max(writes.fp8_matmuls, precision.fp8_matmuls);
    const Type& type = operands[written].type;
    if (writes_gradient && !type.requires_grad && CategoryOf(type.dtype) >= Category::kFloat)
      writes.gained_gradient.insert(operands[written].history);
  }
  return results;
}

Value Interpreter::Skip(std::shared_ptr<const Gap> gap, const std::vector<Value>& operands,
                        const Effects& effects) {
  has_gaps_ = true;
  if (effects.random) missed_draw_ = gap;
  Value result{.gap = std::move(gap)};
  for (uint32_t i = 0; i < operands.size(); ++i) {
    std::vector<std::shared_ptr<Elements>> storages = operands[i].may_share;
    if (operands[i].type.is_tensor()) storages.push_back(operands[i].tensor.storage);
    for (const std::shared_ptr<Elements>& storage : storages) {
      if (effects.barrier || std::ranges::count(effects.writes, i) > 0) {
        std::shared_ptr<const Gap>& spoiled = writes_[storage].gap;
        if (!spoiled) spoiled = result.gap;
      } else if (std::ranges::count(effects.aliases, i) > 0 &&
                 std::ranges::count(result.may_share, storage) == 0) {
        result.may_share.push_back(storage);
      }
    }
  }
  return result;
}

}  // namespace graphopt
