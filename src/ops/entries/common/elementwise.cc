#include "ops/entries/common/elementwise.h"

#include <algorithm>
#include <cmath>
#include <forward_list>

#include "ops/entries/common/siblings.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

bool IsMask(const Parameter& parameter) {
  return parameter.name == "condition" || parameter.name == "mask";
}

// Whether the argument has a say in the dtype, as a coefficient such as `alpha` does not.
bool IsPromoted(const Parameter& parameter) {
  if (parameter.kind != Parameter::Kind::kScalar) {
    return parameter.kind <= Parameter::Kind::kTensorLike && !IsMask(parameter);
  }
  const std::string_view name = parameter.name;
  return name == "other" || name == "self" || name == "exponent" || name == "min" || name == "max";
}

DType CommonDType(const Invocation& call) {
  absl::InlinedVector<Arg, 3> promoted;
  for (size_t i = 0; i < call.args().size(); ++i) {
    if (IsPromoted(call.op().schema.parameters[i])) promoted.push_back(call.args()[i]);
  }
  return ResultType(call.scope(), promoted);
}

DType Promote(DType common, Promotion promotion) {
  const bool is_integral = CategoryOf(common) < Category::kFloat;
  if ((promotion == Promotion::kNumeric && common == DType::kBool) ||
      (promotion == Promotion::kFloating && is_integral) ||
      (promotion == Promotion::kIntegral && !is_integral)) {
    Fail("it takes no {} operands", Name(common));
  }
  if (promotion == Promotion::kToBool) return DType::kBool;
  return promotion == Promotion::kToFloat && is_integral ? DType::kFloat32 : common;
}

// Stacking gives a 0-d tensor an axis, and with it a say in the dtype and a duty to share the
// device.
void CheckStackingKeepsTypes(const Siblings& siblings) {
  const Type* first = nullptr;
  std::optional<DType> dtype;
  for (const Parameter& parameter : siblings.op().schema.parameters) {
    if (!siblings.is_tensor(parameter.name)) continue;
    const Type& type = siblings.tensor(parameter.name);
    if (first == nullptr) first = &type;
    if (!dtype && !IsMask(parameter)) dtype = type.dtype;
    if (type.device != first->device || (!IsMask(parameter) && type.dtype != dtype)) {
      GiveUp("a 0-d operand meets another dtype or device");
    }
  }
}

Arg BatchElementwise(Builder& builder, const Siblings& siblings) {
  const std::vector<Parameter>& parameters = siblings.op().schema.parameters;
  int rank = 0;
  absl::InlinedVector<size_t, 3> tensors, stacked;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (!siblings.is_tensor(parameters[i].name)) continue;
    rank = std::max(rank, siblings.tensor(parameters[i].name).rank());
    tensors.push_back(i);
    if (!siblings.shared(parameters[i].name)) stacked.push_back(i);
  }
  if (tensors.empty()) GiveUp("no operand is a tensor");
  if (stacked.empty()) stacked.push_back(tensors.front());
  Args args(siblings.args().begin(), siblings.args().end());
  for (const size_t i : stacked) {
    if (siblings.tensor(parameters[i].name).rank() == 0) CheckStackingKeepsTypes(siblings);
    args[i] = StackedToRank(builder, siblings, parameters[i].name, rank);
  }
  return builder.Emit(siblings.op(), std::move(args));
}

void ApplyFormula(const Evaluation& call, Promotion promotion, const Formula& formula,
                  const Tensor& result) {
  Args operands;
  for (size_t i = 0; i < call.args().size(); ++i) {
    if (call.op().schema.parameters[i].kind == Parameter::Kind::kString) continue;
    operands.push_back(call.args()[i]);
  }
  // Arithmetic on narrow floats runs in float32, which numbers enter directly; comparisons do not.
  const bool compares = promotion == Promotion::kToBool;
  const DType dtype = compares ? CommonDType(call) : result.dtype;
  const bool widens = !compares && IsFloat(dtype) && dtype < DType::kFloat32;
  MapElements(call, operands, dtype, widens ? DType::kFloat32 : dtype, formula, result);
}

const Variant& ChooseVariant(const Invocation& call, const std::vector<Variant>& variants) {
  const std::string& parameter = call.op().schema.parameters.back().name;
  const auto found = std::ranges::find(variants, call.text(parameter), &Variant::name);
  if (found == variants.end()) Fail("unknown {} '{}'", parameter, call.text(parameter));
  return *found;
}

}  // namespace

Op& AddElementwise(OpTable& table, std::string_view schema, Promotion promotion, Formula formula) {
  return AddElementwise(
      table, schema,
      [promotion](const Invocation& call) { return Results{ElementwiseType(call, promotion)}; },
      [promotion, formula = std::move(formula)](const Evaluation& call, absl::Span<Tensor> out) {
        ApplyFormula(call, promotion, formula, out[0]);
      });
}

Op& AddElementwise(OpTable& table, std::string_view schema, const std::vector<Variant>& variants) {
  return AddElementwise(
      table, schema,
      [variants](const Invocation& call) {
        return Results{ElementwiseType(call, ChooseVariant(call, variants).promotion)};
      },
      [variants](const Evaluation& call, absl::Span<Tensor> out) {
        const Variant& variant = ChooseVariant(call, variants);
        ApplyFormula(call, variant.promotion, variant.formula, out[0]);
      });
}

Op& AddElementwise(OpTable& table, std::string_view schema, TypeRule type_rule, Kernel kernel) {
  return table.Add(schema)
      .Typed(std::move(type_rule), StrideUse::kPropagated)
      .Evaluated(std::move(kernel))
      .Is(Trait::kPointwise)
      .Batched(Family::kPointwise, BatchElementwise);
}

Type ElementwiseType(const Invocation& call, Promotion promotion) {
  absl::InlinedVector<const Type*, 3> operands;
  const Type* mask = nullptr;
  Shape shape;
  for (size_t i = 0; i < call.args().size(); ++i) {
    const Parameter& parameter = call.op().schema.parameters[i];
    const Ref* ref = call.args()[i].get_if<Ref>();
    if (ref == nullptr || !call.scope().type(*ref).is_tensor()) continue;
    const Type& operand = *operands.emplace_back(&call.scope().type(*ref));
    if (IsMask(parameter)) mask = &operand;
    if (IsMask(parameter) && operand.dtype != DType::kBool && operand.dtype != DType::kUInt8) {
      Fail("the {} must be bool, not {}", parameter.name, Name(operand.dtype));
    }
    shape = Broadcast(shape, operand.shape);
  }
  const DType common = CommonDType(call);
  Type result = call.Fresh(Promote(common, promotion), std::move(shape));
  std::forward_list<Type> copies;
  for (const Type*& operand : operands) {
    if (operand->device != result.device && (operand->rank() > 0 || operand->device != "cpu")) {
      Fail("its operands are on both {} and {}", result.device, operand->device);
    }
    // A CPU casts operands beforehand, and the copy of a broadcast one has a say in the strides.
    const bool is_cast =
        operand->dtype != (promotion == Promotion::kToBool ? common : result.dtype);
    if (is_cast && result.device == "cpu" && operand != mask && !operand->is_contiguous()) {
      copies.emplace_front(*operand).strides = PreservedStrides(*operand);
      operand = &copies.front();
    }
  }
  result.strides = ElementwiseStrides(result.shape, operands);
  return result;
}

void MapElements(const Evaluation& call, const Args& operands, DType dtype, DType number_dtype,
                 const Formula& formula, const Tensor& result) {
  std::vector<Elements> columns;
  for (const Arg& operand : operands) {
    const Tensor data = call.data(operand);
    Elements& column = columns.emplace_back(data.BroadcastTo(result.shape).Read());
    const DType target = data.shape.empty() ? number_dtype : dtype;
    if (target == data.dtype || CategoryOf(target) < CategoryOf(data.dtype)) continue;
    for (double& element : column) element = RoundTo(target, element);
  }
  Elements elements(CountElements(result.shape)), point(columns.size());
  for (size_t at = 0; at < elements.size(); ++at) {
    for (size_t i = 0; i < columns.size(); ++i) point[i] = columns[i][at];
    elements[at] = formula(point.data());
  }
  result.Write(elements);
}

double Larger(double a, double b) { return a < b || std::isnan(b) ? b : a; }
double Smaller(double a, double b) { return a > b || std::isnan(b) ? b : a; }

}  // namespace graphopt
