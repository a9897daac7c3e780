#include "runtime/body.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/node_call.h"
#include "analysis/verify.h"
#include "formats/text.h"
#include "runtime/tile_builder.h"

namespace graphopt::tiles {
namespace {

using Element = TensorView::Element;

// All of them must have the rows of the first that has any.
std::vector<Type> CheckedTypes(const Graph& graph, bool are_results) {
  std::vector<Type> types;
  if (are_results) {
    for (const ValueId result : graph.operands(graph.last())) types.push_back(graph.type(result));
  } else {
    for (const NodeId id : Placeholders(graph)) types.push_back(graph.type(graph.result(id)));
  }
  std::optional<Size> rows;
  for (const Type& type : types) {
    if (!type.is_tensor() || !ElementOf(type.dtype) || type.device != "cpu")
      GiveUp("a region takes and returns float32, bfloat16 and bool on a CPU, not {}",
             ToString(type));
    const std::optional<int> axis = RowAxis(type);
    if (axis && !rows) rows = type.shape[*axis];
    if (axis ? type.shape[*axis] != *rows : are_results)
      GiveUp("{} lacks the region's rows", ToString(type));
  }
  if (!rows) GiveUp("a region needs rows: an axis whose size is a symbol");
  return types;
}

Args AddOperands(TileBuilder& builder, const std::vector<Type>& types, const Flags& is_wanted) {
  Args operands;
  for (int i = 0; i < std::ssize(types); ++i) {
    Type type = Type::Tensor(types[i].dtype, types[i].shape);
    type.requires_grad = !is_wanted.empty() && is_wanted[i] && IsFloat(type.dtype);
    operands.push_back(builder.AddOperand(type, i));
  }
  return operands;
}

Steps ForwardSteps(const Graph& graph, const std::vector<Type>& operands) {
  TileBuilder builder;
  int index = 0;
  for (const Arg& result : Replay(graph, builder, AddOperands(builder, operands, {})))
    builder.steps.Store({Slot::kResult, index++, *RowAxis(builder.tensor(result))},
                        builder.ViewOf(result));
  return std::move(builder.steps);
}

bool HasShape(const TensorView& tensor, const Type& type, int64_t rows) {
  const auto fits = [&](int64_t given, const Size& size) {
    return given == (size.is_constant() ? size.constant() : rows);
  };
  return std::ranges::equal(std::span(tensor.shape, tensor.rank), type.shape, fits);
}

// `is_needed` is empty if all are.
void Check(std::string_view what, TensorViews tensors, const std::vector<Type>& types, int64_t rows,
           const Flags& is_needed = {}, bool may_be_wide = false) {
  if (tensors.size() != types.size())
    Fail("the region has {} {}s, not {}", types.size(), what, tensors.size());
  for (size_t i = 0; i < types.size(); ++i) {
    const TensorView& tensor = tensors[i];
    if (!is_needed.empty() && !is_needed[i]) continue;
    const bool has_dtype = tensor.element == ElementOf(types[i].dtype) ||
                           (may_be_wide && tensor.element == Element::kFloat32);
    if (!has_dtype || !HasShape(tensor, types[i], rows)) {
      Fail("the region's {} {} must be {}{} for {} rows, but has {} [{}]", what, i,
           ShortName(types[i].dtype), ToString(types[i].shape), rows,
           has_dtype ? "the shape" : "another dtype, and the shape",
           fmt::join(std::span(tensor.shape, tensor.rank), ", "));
    }
    if (tensor.data == nullptr && (rows > 0 || !RowAxis(types[i])))
      Fail("the region's {} {} has no memory", what, i);
  }
}

Flags SlotsOf(const Schedule& schedule, Slot::Role role, size_t count) {
  Flags is_used(count);
  for (const auto* slots : {&schedule.weights, &schedule.weight_gradients, &schedule.transfers}) {
    for (const Slot& slot : *slots) {
      if (slot.role == role) is_used[slot.index] = true;
    }
  }
  return is_used;
}

}  // namespace

std::optional<Element> ElementOf(DType dtype) {
  if (dtype == DType::kFloat32) return Element::kFloat32;
  if (dtype == DType::kBFloat16) return Element::kBFloat16;
  return dtype == DType::kBool ? std::optional(Element::kBool) : std::nullopt;
}

Args Replay(const Graph& graph, Builder& builder, const Args& operands) {
  SideTable<ValueId, Arg> values;
  const std::vector<NodeId> inputs = Placeholders(graph);
  if (inputs.size() != operands.size())
    Fail("the region has {} operands, not {}", inputs.size(), operands.size());
  for (size_t i = 0; i < inputs.size(); ++i) values[graph.result(inputs[i])] = operands[i];
  for (const NodeId id : graph.nodes()) {
    const Node& node = graph[id];
    if (node.kind() == NodeKind::kPlaceholder || id == graph.last()) continue;
    if (node.call == nullptr || node.mode != Mode() || !EffectsOf(graph, id).is_pure())
      GiveUp("a region holds only known calls without effects or modes, unlike '{}'",
             node.label.name);
    Args args = node.call->args;
    for (Arg& arg : args)
      arg.ReplaceRefs([&](Ref ref) { return values[graph.operand(id, ref.index)]; });
    Args results;
    builder.Emit(*node.call->op, std::move(args)).ForEachLeaf([&](const Arg& leaf) {
      results.push_back(leaf);
    });
    if (results.size() != graph.num_results(id))
      GiveUp("'{}' has other results than it says", node.label.name);
    for (uint32_t i = 0; i < results.size(); ++i) values[graph.result(id, i)] = results[i];
  }
  Args results;
  for (const ValueId result : graph.operands(graph.last())) results.push_back(values[result]);
  return results;
}

Body::Body(Module module)
    : module_(std::move(module)),
      operands_(CheckedTypes(module_.graph, /*are_results=*/false)),
      results_(CheckedTypes(module_.graph, /*are_results=*/true)),
      forward_(ForwardSteps(module_.graph, operands_)) {}

Body::Body(std::string_view text) : Body(ParseText(text, OpTable::BuiltIn())) {}

const Adjoint& Body::Differentiate(const Flags& is_wanted, const Flags& is_given) const {
  if (is_wanted.size() != operands_.size() || is_given.size() != results_.size())
    Fail("the region has {} operands and {} results", operands_.size(), results_.size());
  const std::lock_guard lock(mutex_);
  if (const auto found = adjoints_.find({is_wanted, is_given}); found != adjoints_.end())
    return found->second;

  TileBuilder builder;
  const Args operands = AddOperands(builder, operands_, is_wanted);
  const Args results = Replay(module_.graph, builder, operands);
  Flags takes_gradient, is_reached, is_saved, is_result_saved;
  for (int i = 0; i < std::ssize(results); ++i) {
    takes_gradient.push_back(builder.TakesGradient(results[i]));
    if (is_given[i]) builder.Seed(results[i], i);
  }
  builder.RunBackward();
  for (int i = 0; i < std::ssize(operands); ++i) {
    is_reached.push_back(builder.StoreGradient(operands[i], i));
    is_saved.push_back(builder.IsSaved(operands[i]));
  }
  for (const Arg& result : results) is_result_saved.push_back(builder.IsSaved(result));
  Adjoint adjoint{Schedule(std::move(builder.steps)),
                  is_reached,
                  is_saved,
                  is_given,
                  takes_gradient,
                  is_result_saved};
  return adjoints_.emplace(std::pair(is_wanted, is_given), std::move(adjoint)).first->second;
}

int64_t Body::CountRows(TensorViews operands) const {
  for (size_t i = 0; i < std::min(operands.size(), operands_.size()); ++i) {
    if (const std::optional<int> axis = RowAxis(operands_[i]))
      return *axis < operands[i].rank ? operands[i].shape[*axis] : 0;
  }
  return 0;
}

void Body::Forward(TensorViews operands, TensorViews results, const Executor& executor) const {
  const int64_t rows = CountRows(operands);
  Check("operand", operands, operands_, rows);
  Check("result", results, results_, rows);
  executor.Run(forward_, {operands, {}, results, {}}, rows);
}

void Body::Backward(const Adjoint& adjoint, const Tensors& tensors,
                    const Executor& executor) const {
  const int64_t rows = CountRows(tensors[Slot::kOperand]);
  const Schedule& schedule = adjoint.schedule;
  Check("operand", tensors[Slot::kOperand], operands_, rows, {}, /*may_be_wide=*/true);
  Check("saved operand", tensors[Slot::kSavedOperand], operands_, rows,
        SlotsOf(schedule, Slot::kSavedOperand, operands_.size()));
  Check("result's gradient", tensors[Slot::kResult], results_, rows, adjoint.is_given);
  Check("operand's gradient", tensors[Slot::kOperandGradient], operands_, rows, adjoint.is_reached);
  executor.Run(schedule, tensors, rows);
}

}  // namespace graphopt::tiles
