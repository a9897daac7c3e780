#include "runtime/body.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/node_call.h"
#include "analysis/verify.h"
#include "formats/text.h"
#include "ops/rules.h"
#include "runtime/tile_builder.h"
#include "runtime/transfer.h"

namespace graphopt::tiles {
namespace {

using Element = TensorView::Element;

// A loop may draw another subset of the results on each step.
constexpr size_t kMaxAdjoints = 64;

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
    if (!type.is_tensor() || !ElementOf(type.dtype) || type.device != "cpu" ||
        (are_results && CategoryOf(type.dtype) == Category::kInteger))
      GiveUp(
          "a region takes indices, and takes and returns float32, bfloat16 and bool on a CPU, not "
          "{}",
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

// The builder's steps so far, and those that store the results.
Steps WithStores(Steps steps, const TileBuilder& builder, const Args& results) {
  for (int i = 0; i < std::ssize(results); ++i)
    steps.Store({Slot::kResult, i, *RowAxis(builder.tensor(results[i]))},
                builder.ViewOf(results[i]));
  return steps;
}

Steps ForwardSteps(const Graph& graph, const std::vector<Type>& operands) {
  TileBuilder builder;
  const Args results = Replay(graph, builder, AddOperands(builder, operands, {}));
  return WithStores(std::move(builder.steps), builder, results);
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

// A forward and then its backward, in one list of steps.
class Joint {
 public:
  Joint(const Body& body, const Flags& is_wanted, const Flags& is_given) : is_given_(is_given) {
    if (is_wanted.size() != body.operands().size() || is_given.size() != body.results().size())
      Fail("the region has {} operands and {} results", body.operands().size(),
           body.results().size());
    operands_ = AddOperands(builder_, body.operands(), is_wanted);
    results_ = Replay(body.module().graph, builder_, operands_);
  }

  Training Train() && {
    Steps forward = WithStores(builder_.steps, builder_, results_);
    const size_t steps = builder_.steps.list.size(), buffers = builder_.steps.buffers.size();
    AddBackward();
    const Stash stash(builder_.steps, steps, builder_.CountSavedElements(buffers));
    stash.AddToForward(forward);
    return {stash, Schedule(std::move(forward)), Finish(&stash)};
  }

  std::shared_ptr<const Adjoint> Differentiate(const Stash* stash) && {
    AddBackward();
    return Finish(stash);
  }

 private:
  void AddBackward() {
    for (int i = 0; i < std::ssize(results_); ++i) {
      if (is_given_[i]) builder_.Seed(results_[i], i);
    }
    builder_.RunBackward();
    for (int i = 0; i < std::ssize(operands_); ++i)
      is_reached_.push_back(builder_.StoreGradient(operands_[i], i));
  }

  std::shared_ptr<const Adjoint> Finish(const Stash* stash) {
    if (stash != nullptr) stash->AddToBackward(builder_.steps);
    Adjoint adjoint{.schedule = Schedule(std::move(builder_.steps)),
                    .is_reached = is_reached_,
                    .is_given = is_given_};
    for (const Arg& operand : operands_) adjoint.is_saved.push_back(builder_.IsSaved(operand));
    for (const Arg& result : results_) {
      adjoint.takes_gradient.push_back(builder_.TakesGradient(result));
      adjoint.is_result_saved.push_back(builder_.IsSaved(result));
    }
    adjoint.is_read = SlotsOf(adjoint.schedule, Slot::kOperand, operands_.size());
    adjoint.is_read_as_saved = SlotsOf(adjoint.schedule, Slot::kSavedOperand, operands_.size());
    return std::make_shared<const Adjoint>(std::move(adjoint));
  }

  TileBuilder builder_;
  Args operands_, results_;
  Flags is_given_, is_reached_;
};

bool HasShape(const TensorView& tensor, const Signature& signature, int64_t rows) {
  bool fits = tensor.rank == std::ssize(signature.row.extents);
  for (int axis = 0; fits && axis < tensor.rank; ++axis)
    fits = tensor.shape[axis] == (axis == signature.row_axis ? rows : signature.row.extents[axis]);
  return fits;
}

// `is_needed` is empty if all are.
void Check(std::string_view what, TensorViews tensors, const std::vector<Signature>& signatures,
           int64_t rows, const Flags& is_needed = {}, bool may_be_wide = false) {
  if (tensors.size() != signatures.size())
    Fail("the region has {} {}s, not {}", signatures.size(), what, tensors.size());
  for (size_t i = 0; i < signatures.size(); ++i) {
    const TensorView& tensor = tensors[i];
    const Signature& signature = signatures[i];
    if (!is_needed.empty() && !is_needed[i]) continue;
    const bool has_dtype =
        tensor.element == signature.element || (may_be_wide && tensor.element == Element::kFloat32);
    if (!has_dtype || !HasShape(tensor, signature, rows)) {
      Shape shape(signature.row.extents.begin(), signature.row.extents.end());
      if (signature.row_axis >= 0) shape[signature.row_axis] = Size::Of({"n"});
      Fail("the region's {} {} must be {}{} for {} rows, but has {} [{}]", what, i,
           ShortName(signature.dtype), ToString(shape), rows,
           has_dtype ? "the shape" : "another dtype, and the shape",
           fmt::join(std::span(tensor.shape, tensor.rank), ", "));
    }
    if (tensor.data == nullptr && (rows > 0 || signature.row_axis < 0))
      Fail("the region's {} {} has no memory", what, i);
  }
}

void CheckStash(const Schedule& schedule, TensorViews stash, int64_t rows) {
  const int64_t floats = schedule.stash_floats * CountTiles(rows);
  if (floats > 0 && (stash.empty() || !IsDenseFloat(stash[0]) || CountElements(stash[0]) < floats))
    Fail("the region's stash must be {} dense floats", floats);
}

}  // namespace

std::optional<Element> ElementOf(DType dtype) {
  if (dtype == DType::kFloat32) return Element::kFloat32;
  if (dtype == DType::kBFloat16) return Element::kBFloat16;
  if (dtype == DType::kInt32) return Element::kInt32;
  if (dtype == DType::kInt64) return Element::kInt64;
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

Signature::Signature(const Type& type)
    : dtype(type.dtype),
      element(*ElementOf(type.dtype)),
      row(View::Dense(0, ExtentsOf(type))),
      row_axis(RowAxis(type).value_or(-1)) {}

Body::Body(Module module)
    : module_(std::move(module)),
      operands_(CheckedTypes(module_.graph, /*are_results=*/false)),
      results_(CheckedTypes(module_.graph, /*are_results=*/true)),
      operand_signatures_(operands_.begin(), operands_.end()),
      result_signatures_(results_.begin(), results_.end()),
      forward_(ForwardSteps(module_.graph, operands_)) {}

Body::Body(std::string_view text) : Body(ParseText(text, OpTable::BuiltIn())) {}

const Training& Body::Train(const Flags& is_wanted) const {
  const std::lock_guard lock(mutex_);
  if (const auto found = trainings_.find(is_wanted); found != trainings_.end())
    return found->second;
  Training training = Joint(*this, is_wanted, Flags(results_.size(), true)).Train();
  return trainings_.emplace(is_wanted, std::move(training)).first->second;
}

std::shared_ptr<const Adjoint> Body::Differentiate(const Flags& is_wanted, const Flags& is_given,
                                                   bool has_stash) const {
  const Training* training = has_stash ? &Train(is_wanted) : nullptr;
  if (has_stash && is_given == training->whole->is_given) return training->whole;
  const std::lock_guard lock(mutex_);
  const std::tuple key(is_wanted, is_given, has_stash);
  if (const auto found = adjoints_.find(key); found != adjoints_.end()) return found->second;
  auto adjoint =
      Joint(*this, is_wanted, is_given).Differentiate(has_stash ? &training->stash : nullptr);
  if (adjoints_.size() == kMaxAdjoints) adjoints_.clear();
  return adjoints_[key] = std::move(adjoint);
}

int64_t Body::CountRows(TensorViews operands) const {
  for (size_t i = 0; i < std::min(operands.size(), operands_.size()); ++i) {
    if (const int axis = operand_signatures_[i].row_axis; axis >= 0)
      return axis < operands[i].rank ? operands[i].shape[axis] : 0;
  }
  return 0;
}

void Body::Forward(const Schedule& schedule, const Tensors& tensors,
                   const Executor& executor) const {
  const int64_t rows = CountRows(tensors[Slot::kOperand]);
  Check("operand", tensors[Slot::kOperand], operand_signatures_, rows);
  Check("result", tensors[Slot::kResult], result_signatures_, rows);
  CheckStash(schedule, tensors[Slot::kStash], rows);
  executor.Run(schedule, tensors, rows);
}

void Body::Backward(const Adjoint& adjoint, const Tensors& tensors, int64_t rows,
                    const Executor& executor) const {
  Check("operand", tensors[Slot::kOperand], operand_signatures_, rows, adjoint.is_read,
        /*may_be_wide=*/true);
  Check("saved operand", tensors[Slot::kSavedOperand], operand_signatures_, rows,
        adjoint.is_read_as_saved);
  Check("result's gradient", tensors[Slot::kResult], result_signatures_, rows, adjoint.is_given);
  Check("operand's gradient", tensors[Slot::kOperandGradient], operand_signatures_, rows,
        adjoint.is_reached);
  CheckStash(adjoint.schedule, tensors[Slot::kStash], rows);
  executor.Run(adjoint.schedule, tensors, rows);
}

}  // namespace graphopt::tiles
