#include "ops/op.h"

#include <absl/strings/str_split.h>

#include <algorithm>

namespace graphopt {

bool Siblings::shared(std::string_view name) const {
  const Args each = Each(name);
  return std::ranges::adjacent_find(each, std::not_equal_to()) == each.end();
}

Op& Op::Spelled(std::string_view target, std::string_view parameters) {
  spellings.push_back({std::string(target), ParseParameters(parameters)});
  return *this;
}

Op& Op::Takes(OperandRole role, std::string parameter) {
  roles.emplace_back(role, std::move(parameter));
  return *this;
}

Op& Op::Multiplies(MatmulForm form) {
  matmul = form;
  return Is(Trait::kAccumulates);
}

Op& Op::Typed(TypeRule rule, StrideUse use) {
  type_rule = std::move(rule);
  return Strides(use);
}

Op& Op::Evaluated(Kernel rule) {
  kernel = std::move(rule);
  return *this;
}

Op& Op::NormalizedAs(Expansion rule) {
  normal_form = std::move(rule);
  return *this;
}

Op& Op::LoweredAs(Expansion rule) {
  lowering = std::move(rule);
  return *this;
}

Op& Op::Batched(Family selection, BatchRule rule, std::vector<VaryingArgument> varying) {
  family = selection;
  batch_rule = std::move(rule);
  batch_varying = std::move(varying);
  return *this;
}

Op& Op::BatchedOnlyIf(std::function<bool(const Invocation&)> condition) {
  batch_condition = std::move(condition);
  return *this;
}

Op& Op::Widened(BatchRule rule, std::vector<VaryingArgument> varying) {
  wide_rule = std::move(rule);
  wide_varying = std::move(varying);
  return *this;
}

Op& Op::WithOverhead(double calls) {
  overhead = calls;
  return *this;
}

Op& Op::Maps(LayoutKind map) {
  layout_kind = map;
  return *this;
}

Op& Op::Derived(std::string_view parameters, DerivativeRule rule) {
  const std::vector<std::string> names = absl::StrSplit(std::string(parameters), ' ');
  std::erase_if(derivatives, [&](const Derivative& each) { return each.parameters == names; });
  derivatives.push_back({names, std::move(rule)});
  return *this;
}

Op& Op::TrainedAs(Expansion rule) {
  training_form = std::move(rule);
  return *this;
}

Op& Op::WrittenBack(WriteBack rule) {
  write_back = std::move(rule);
  return *this;
}

Op& Op::WithEffects(std::function<void(const Invocation&, Effects&)> rule) {
  effects_rule = std::move(rule);
  return *this;
}

Op& Op::NoOpIf(std::function<bool(const Invocation&)> rule) {
  is_no_op = std::move(rule);
  return *this;
}

Op& Op::Costing(std::function<double(const Invocation&, const Type&)> rule) {
  flops = std::move(rule);
  return *this;
}

Op& Op::Strides(StrideUse use) {
  stride_use = use;
  return *this;
}

Op& Op::UnderAutocast(Autocast policy) {
  autocast = policy;
  return *this;
}

Op& Op::Differentiable(size_t results, std::vector<std::string> parameters) {
  differentiable_results = results;
  gradient_parameters = std::move(parameters);
  return *this;
}

Op& Op::CheckedInPython(std::function<bool(const Invocation&)> check) {
  wrapper_check = std::move(check);
  return *this;
}

Op& Op::ToleratesRounding(std::vector<std::string> parameters,
                          std::function<bool(const Invocation&)> condition) {
  rounding_tolerant = std::move(parameters);
  rounding_condition = std::move(condition);
  return *this;
}

Op& Op::RoundedAs(Expansion rule) {
  rounding_form = std::move(rule);
  return *this;
}

Op& Op::Random() {
  return WithEffects([](const Invocation&, Effects& effects) { effects.random = true; });
}

Op& Op::Ordered() {
  return WithEffects([](const Invocation&, Effects& effects) { effects.ordered = true; });
}

Op& Op::Barrier() {
  return WithEffects([](const Invocation&, Effects& effects) { effects.barrier = true; });
}

bool Op::HasRole(std::string_view parameter, OperandRole role) const {
  return std::ranges::any_of(
      roles, [&](const auto& each) { return each.first == role && each.second == parameter; });
}

bool Op::PassesGradientTo(size_t parameter) const {
  return gradient_parameters.empty() ||
         std::ranges::count(gradient_parameters, schema.parameters[parameter].name) > 0;
}

bool ToleratesRounding(const Invocation& call, std::string_view parameter) {
  const Op& op = call.op();
  if (std::ranges::count(op.rounding_tolerant, parameter) == 0) return false;
  try {
    return !op.rounding_condition || op.rounding_condition(call);
  } catch (const Error&) {
    return false;
  }
}

Effects EffectsOf(const Invocation& call) {
  const Op& op = call.op();
  Effects effects;
  for (size_t i = 0; i < call.args().size(); ++i) {
    const Parameter& parameter = op.schema.parameters[i];
    if (!parameter.is_aliased) continue;
    call.args()[i].ForEachRef([&](Ref ref) {
      effects.aliases.push_back(ref.index);
      if (parameter.is_written) effects.writes.push_back(ref.index);
    });
  }
  try {
    if (op.effects_rule) op.effects_rule(call, effects);
  } catch (const Error&) {
    effects.barrier = true;
  }
  return effects;
}

}  // namespace graphopt
