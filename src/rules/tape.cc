#include "rules/tape.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <ranges>

#include "eval/precision.h"
#include "ops/autocast.h"

namespace graphopt::rules {
namespace {

bool IsFinite(double element) { return std::isfinite(element); }
bool IsSmallHalf(double x) { return std::abs(x) <= 4 && 2 * x == std::round(2 * x); }

}  // namespace

Ref Tape::Add(const Type& type, const Elements& elements) {
  const Value& value = values_.emplace_back(Value::Zeros(type));
  value.tensor.Write(elements);
  if (ToleranceOf(type) > ToleranceOf({.kind = Type::Kind::kTensor, .dtype = coarsest}))
    coarsest = type.dtype;
  return {static_cast<uint32_t>(values_.size() - 1)};
}

Arg Tape::Emit(const Op& op, Args args) {
  bool needs_gradient = false;
  for (Arg& arg : args) {
    arg.ReplaceRefs([&](Ref ref) {
      needs_gradient |= mode_.grad && type(ref).requires_grad;
      return Cast(ref, AutocastDType(op, mode_, type(ref)));
    });
  }
  const absl::Cleanup restore = [this, outer = mode_] { mode_ = outer; };
  mode_ = ModeWithin({op, args, *this, mode_});
  const Expansion& expansion = op.training_form ? op.training_form : op.expansion();
  if (expansion && (!op.kernel || (needs_gradient && op.derivatives.empty()))) {
    try {
      if (op.type_rule)
        InferResults(ops(), {op, args, *this, mode_});  // It may assume a valid call.
      return expansion(*this, {op, args, *this, mode_});
    } catch (const Undecided&) {
      if (!op.kernel) throw;
    }
  }
  const Arg results = Run(op, args);
  if (needs_gradient)
    records_.push_back({&op, std::move(args), results.is<Ref>() ? Args{results} : results.items()});
  return results;
}

Arg Tape::Run(const Op& op, const Args& args) {
  std::vector<Value> operands;
  Args numbered = args, results;
  for (Arg& arg : numbered) {
    arg.ReplaceRefs([&](Ref ref) {
      operands.push_back(values_[ref.index]);
      return Ref{static_cast<uint32_t>(operands.size() - 1)};
    });
  }
  for (Value& result : machine_.Run(op, std::move(numbered), operands, mode_)) {
    if (result.type.kind != Type::Kind::kNone && !result.type.is_tensor())
      GiveUp("it gives a number that depends on data");
    const auto is_viewed = [&](const Value& each) {
      return each.tensor.storage == result.tensor.storage;
    };
    if (result.type.is_tensor() && IsFloat(result.type.dtype) &&
        std::ranges::none_of(operands, is_viewed))
      Observe(args, result);
    results.emplace_back(Ref{static_cast<uint32_t>(values_.size())});
    values_.push_back(std::move(result));
  }
  return op.schema.returns_tuple ? Arg::List(results) : results.front();
}

void Tape::Observe(const Args& args, const Value& result) {
  const DType dtype = result.type.dtype;
  if (dtype != coarsest &&
      ToleranceOf(result.type) > ToleranceOf({.kind = Type::Kind::kTensor, .dtype = coarsest}))
    coarsest = dtype;
  has_float16 |= dtype == DType::kFloat16;
  Elements& elements = *result.tensor.storage;
  if (const auto [share, rng, keeps_ties] = shake_; rng != nullptr) {
    const Elements moves = rng->Uniform(std::ssize(elements), 1 - share, 1 + share);
    for (size_t i = 0; i < elements.size(); ++i) {
      if (!keeps_ties || !IsSmallHalf(elements[i]))
        elements[i] = RoundTo(dtype, elements[i] * moves[i]);
    }
  }
  has_subnormal |= std::ranges::any_of(elements, [&](double x) {
    return x != 0 && std::abs(x) < (dtype == DType::kFloat64 ? DBL_MIN : FLT_MIN);
  });
  if (std::ranges::all_of(elements, IsFinite)) return;
  bool were_finite = true;
  Arg::List(args).ForEachLeaf([&](const Arg& leaf) {
    if (leaf.is<Float>()) were_finite &= IsFinite(leaf.get<Float>().value);
    if (leaf.is<Ref>()) were_finite &= std::ranges::all_of(data(leaf.get<Ref>()).Read(), IsFinite);
  });
  made_infinity |=
      were_finite && std::ranges::any_of(elements, [](double x) { return std::isinf(x); });
  made_nan |= were_finite && std::ranges::any_of(elements, [](double x) { return std::isnan(x); });
}

// Undoes broadcasting and promotion.
Arg Tape::SumTo(const Arg& gradient, const Type& operand) {
  Shape padded = operand.shape;
  padded.insert(padded.begin(), std::max(tensor(gradient).rank() - operand.rank(), 0), 1);
  Args axes;
  for (int axis = 0; axis < tensor(gradient).rank(); ++axis) {
    if (padded[axis] != tensor(gradient).shape[axis]) axes.emplace_back(axis);
  }
  const Arg sum = axes.empty() ? gradient : Emit("sum.dim_IntList", {gradient, Arg::List(axes)});
  return Cast(Reshape(sum, operand.shape), operand.dtype);
}

void Tape::PullBack(const Record& record, Args& sums, std::vector<bool>& is_reached) {
  const auto& [op, args, results] = record;
  const auto wants = [&](const Arg& leaf) {
    return leaf.is<Ref>() && type(leaf.get<Ref>()).requires_grad;
  };
  Args gradients;
  bool has_reached = false;
  for (const Arg& result : results) {
    gradients.push_back(sums[result.get<Ref>().index]);
    has_reached |= is_reached[result.get<Ref>().index] && wants(result);
  }
  if (!has_reached) return;
  std::vector<bool> is_wanted(args.size());
  for (size_t i = 0; i < args.size(); ++i)
    args[i].ForEachLeaf([&](const Arg& leaf) {
      is_wanted[i] = is_wanted[i] || (wants(leaf) && op->PassesGradientTo(i));
    });
  const Pullback pullback({*op, args, *this, {}}, *this, results, gradients, is_wanted);
  const auto is_asked = [&](const std::string& name) { return pullback.Wants(name); };
  for (const auto& [names, rule] : op->derivatives) {
    if (std::ranges::none_of(names, is_asked)) continue;
    const Arg answer = std::ranges::all_of(gradients, &Arg::is_none) ? Arg() : rule(pullback);
    for (size_t i = 0; i < names.size(); ++i) {
      if (!is_asked(names[i])) continue;
      const Arg& whole = names.size() > 1 && !answer.is_none() ? answer.items()[i] : answer;
      const int parameter = op->schema.Find(names[i]);
      is_wanted[parameter] = false;
      size_t index = 0;
      args[parameter].ForEachLeaf([&](const Arg& leaf) {
        const Arg& part = whole.is_sequence() ? whole.items()[index++] : whole;
        if (!wants(leaf)) return;
        is_reached[leaf.get<Ref>().index] = true;
        if (part.is_none()) return;
        Arg& sum = sums[leaf.get<Ref>().index];
        const Arg fitted = SumTo(part, tensor(leaf));
        sum = sum.is_none() ? fitted : Emit("add.Tensor", {sum, fitted});
      });
    }
  }
  if (std::ranges::count(is_wanted, true) > 0) GiveUp("{} has no derivative rule", op->name);
}

std::vector<std::optional<Elements>> Tape::Gradients(Ref result, const Elements& tangent,
                                                     size_t count) {
  const absl::Cleanup restore = [this, outer = std::exchange(mode_, {.grad = false})] {
    mode_ = outer;
  };
  Args sums(values_.size());
  std::vector<bool> is_reached(values_.size());
  sums[result.index] =
      Add(Type::Tensor(type(result).dtype, type(result).shape, type(result).device), tangent);
  is_reached[result.index] = true;
  for (const Record& record : std::views::reverse(records_)) PullBack(record, sums, is_reached);
  std::vector<std::optional<Elements>> gradients(count);
  for (uint32_t i = 0; i < count; ++i) {
    if (!is_reached[i]) continue;
    gradients[i] = sums[i].is_none() ? Elements(CountElements(data({i}).shape))
                                     : data(sums[i].get<Ref>()).Read();
  }
  return gradients;
}

}  // namespace graphopt::rules
