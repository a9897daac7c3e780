// Type inference for one call: the parts that all ops share.
#include <algorithm>
#include <deque>

#include "ops/autocast.h"
#include "ops/op.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// Follows an expansion, keeping only types.
class TypeTracer final : public Builder {
 public:
  TypeTracer(const OpTable& ops, Mode mode) : Builder(ops), mode_(mode) {}

  Ref Add(Type type) {
    types_.push_back(std::move(type));
    return {static_cast<uint32_t>(types_.size() - 1)};
  }
  const Type& type(Ref ref) const override { return types_[ref.index]; }

  Arg Emit(const Op& op, Args args) override {
    Args refs;
    for (Type& result : InferResults(ops(), Invocation(op, args, *this, mode_))) {
      refs.emplace_back(Add(std::move(result)));
    }
    return op.schema.returns_tuple ? Arg::List(refs) : refs.front();
  }

 private:
  Mode mode_;
  std::deque<Type> types_;
};

// The call's arguments, with its operands as the op receives them.
Args Import(const Invocation& call, TypeTracer& tracer) {
  Args args(call.args().begin(), call.args().end());
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) {
      Type type = call.scope().type(ref);
      if (const DType dtype = AutocastDType(call.op(), call.mode(), type); dtype != type.dtype) {
        type.dtype = dtype;
        type.strides = PreservedStrides(type);
      }
      return tracer.Add(std::move(type));
    });
  }
  return args;
}

Results TraceExpansion(const OpTable& ops, const Invocation& call) {
  const Mode mode = ModeWithin(call);
  TypeTracer tracer(ops, mode);
  const Args args = Import(call, tracer);
  Results results;
  const Arg returned = call.op().definition()(tracer, {call.op(), args, tracer, mode});
  returned.ForEachLeaf([&](const Arg& leaf) {
    if (leaf.is_none()) return results.push_back({.kind = Type::Kind::kNone});
    results.push_back(leaf.is<Ref>() ? tracer.type(leaf.get<Ref>()) : Type::Int(tracer.size(leaf)));
  });
  return results;
}

bool IsNegative(const Size& size) { return size.is_constant() && size.constant() < 0; }

bool ResultsRequireGrad(const Invocation& call) {
  const Op& op = call.op();
  bool requires_grad = false;
  // Even under no_grad, a view or an in-place result has its operand's flag.
  if (!call.mode().grad) {
    for (const uint32_t operand : EffectsOf(call).aliases) {
      requires_grad |= call.scope().type({operand}).requires_grad;
    }
    return requires_grad;
  }
  for (size_t i = 0; i < call.args().size(); ++i) {
    if (!op.PassesGradientTo(i)) continue;
    call.args()[i].ForEachRef(
        [&](Ref ref) { requires_grad |= call.scope().type(ref).requires_grad; });
  }
  return requires_grad;
}

}  // namespace

DType AutocastDType(const Op& op, Mode mode, const Type& operand) {
  const bool is_eligible =
      operand.is_tensor() && IsFloat(operand.dtype) && operand.dtype != DType::kFloat64;
  if (!mode.autocast || !is_eligible) return operand.dtype;
  if (op.autocast == Autocast::kLower) return *mode.autocast;
  if (op.autocast == Autocast::kFloat32) return DType::kFloat32;
  if (op.autocast == Autocast::kNone || operand.device == "cpu") return operand.dtype;
  return op.autocast == Autocast::kLowerOnGpu ? *mode.autocast : DType::kFloat32;
}

Results InferResults(const OpTable& ops, const Invocation& call) {
  const Op& op = call.op();
  if (!op.type_rule) {
    if (!op.definition()) GiveUp("{} has no type rule", op.schema.target);
    return TraceExpansion(ops, call);
  }
  Results results;
  if (call.mode().autocast && op.autocast != Autocast::kNone) {
    TypeTracer tracer(ops, call.mode());
    results = op.type_rule({op, Import(call, tracer), tracer, call.mode()});
  } else {
    results = op.type_rule(call);
  }
  const bool requires_grad = ResultsRequireGrad(call);
  for (size_t i = 0; i < results.size(); ++i) {
    Type& result = results[i];
    if (std::ranges::any_of(result.shape, IsNegative))
      Fail("its result {} would have a negative size", ToString(result.shape));
    // Only its rule knows whether such an op made a view, which starts from its operand's type.
    const bool is_untracked_copy =
        !call.mode().grad && op.stride_use == StrideUse::kViewOrCopy && !result.requires_grad;
    result.requires_grad = requires_grad && !is_untracked_copy && i < op.differentiable_results &&
                           result.is_tensor() && CategoryOf(result.dtype) >= Category::kFloat;
  }
  return results;
}

}  // namespace graphopt
