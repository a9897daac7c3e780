#include "eval/machine.h"

#include <absl/cleanup/cleanup.h>

#include "ops/autocast.h"

namespace graphopt {
namespace {

// Such results need no storage. That matters: each part of a split spans nearly all its source.
bool AlwaysViews(const Op& op) {
  const std::vector<Parameter>& parameters = op.schema.parameters;
  return !parameters.empty() && parameters.front().is_aliased && !op.effects_rule &&
         op.stride_use != StrideUse::kViewOrCopy;
}

Tensor PrepareResult(const Evaluation& call, const Type& type) {
  // A kernel leaves a number in a 0-d tensor.
  if (!type.is_tensor()) return Tensor::Allocate(Type::Tensor(DType::kFloat64, {}));
  if (!AlwaysViews(call.op())) return Tensor::Allocate(type);
  Tensor view = call.data(call.args().front());
  view.shape = ToDims(type.shape);
  view.strides = ToDims(type.strides);
  return view;
}

Arg ToLiteral(const Type& type, double number) {
  switch (type.kind) {
    case Type::Kind::kInt:
      return type.value.value_or(static_cast<int64_t>(RoundTo(DType::kInt64, number)));
    case Type::Kind::kFloat:
      return number;
    case Type::Kind::kBool:
      return number != 0;
    default:
      return {};
  }
}

}  // namespace

std::vector<Value> ReferenceMachine::Run(const Op& op, Args args, absl::Span<const Value> operands,
                                         Mode mode) {
  values_.clear();
  mode_ = mode;
  for (Arg& arg : args) arg.ReplaceRefs([&](Ref ref) { return Hold(operands[ref.index]); });
  std::vector<Value> results;
  Emit(op, std::move(args)).ForEachLeaf([&](const Arg& leaf) {
    results.push_back(leaf.is<Ref>() ? values_[leaf.get<Ref>().index] : Value::Of(leaf));
  });
  return results;
}

Arg ReferenceMachine::Emit(const Op& op, Args args) {
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) { return Cast(ref, AutocastDType(op, mode_, type(ref))); });
  }
  const Evaluation call(op, args, *this, mode_);
  if (op.kernel) return RunKernel(call);
  if (!op.definition()) GiveUp("the evaluator has no kernel for {}", op.schema.target);
  const absl::Cleanup restore = [this, outer = mode_] { mode_ = outer; };
  mode_ = ModeWithin(call);
  return op.definition()(*this, {op, args, *this, mode_});
}

Elements ReferenceMachine::DrawDropoutMask(int64_t count, double p) {
  if (p > 0 && count > 0) dropout_draws_[p] += count;
  if (dropouts_ == Dropouts::kKeepAll) return Elements(count, 1.0);
  Elements mask = rng_.Uniform(count);
  for (double& element : mask) element = element >= p ? 1 : 0;
  return mask;
}

Arg ReferenceMachine::Hold(Value value) {
  if (!value.type.is_tensor()) return value.literal;
  values_.push_back(std::move(value));
  return Ref{static_cast<uint32_t>(values_.size() - 1)};
}

Arg ReferenceMachine::RunKernel(const Evaluation& call) {
  const Results types = InferResults(ops(), call);
  std::vector<Tensor> tensors;
  for (const Type& type : types) tensors.push_back(PrepareResult(call, type));
  call.op().kernel(call, absl::MakeSpan(tensors));
  Args results;
  for (size_t i = 0; i < types.size(); ++i) {
    results.push_back(types[i].is_tensor()
                          ? Hold({.type = types[i], .tensor = std::move(tensors[i])})
                          : ToLiteral(types[i], tensors[i].storage->front()));
  }
  return call.op().schema.returns_tuple ? Arg::List(results) : results.front();
}

}  // namespace graphopt
