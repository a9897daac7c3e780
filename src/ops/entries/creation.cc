// Ops that make a tensor from numbers alone.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

constexpr std::string_view kOptions =
    "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None";
constexpr std::string_view kFormat = ", MemoryFormat? memory_format=None";
// Lowering a literal takes a call for each element.
constexpr size_t kMaxLoweredElements = 64;

// The dtype that PyTorch infers from Python numbers.
DType NaturalDType(const Invocation& call, const Args& numbers) {
  return numbers.empty() ? DType::kFloat32 : ResultType(call.scope(), numbers);
}

// `natural` applies if neither `dtype` nor `self` says otherwise.
Type Created(const Invocation& call, DType natural, Shape shape) {
  for (const Size& size : shape) {
    if (!AssumeLessEqual(0, size)) Fail("the size {} is negative", size);
  }
  const Type model = call.has("self") ? call.tensor("self") : Type{.dtype = natural};
  return Type::Tensor(call.dtype("dtype", model.dtype), std::move(shape),
                      DenseDevice(call, model.device));
}

Results SizedType(const Invocation& call) {
  const DType natural =
      call.has("fill_value") ? NaturalDType(call, {call["fill_value"]}) : DType::kFloat32;
  Type result = Created(call, natural, call.sizes("size"));
  if (call.has("memory_format")) result = CopyOf(result, call.text("memory_format"));
  if (call.has("stride")) result.strides = call.sizes("stride");
  if (result.strides.size() != result.shape.size()) {
    Fail("there are {} sizes but {} strides", result.shape.size(), result.strides.size());
  }
  return {result};
}

Results LikeType(const Invocation& call) {
  const Type& self = call.tensor("self");
  Type result = Created(call, self.dtype, self.shape);
  result.strides = StridesInFormat(self, call.text("memory_format"));
  return {result};
}

void Fill(const Tensor& tensor, double value) {
  tensor.Write(Elements(CountElements(tensor.shape), value));
}

void OnesKernel(const Evaluation& /*call*/, absl::Span<Tensor> results) { Fill(results[0], 1); }

Kernel FillWith(const char* parameter) {
  return [parameter](const Evaluation& call, absl::Span<Tensor> results) {
    Fill(results[0], call.number(parameter));
  };
}

void UniformKernel(const Evaluation& call, absl::Span<Tensor> results) {
  results[0].Write(call.machine().DrawUniform(CountElements(results[0].shape)));
}

// The Box-Muller transform.
void NormalKernel(const Evaluation& call, absl::Span<Tensor> results) {
  Elements draws = call.machine().DrawUniform(CountElements(results[0].shape));
  const Elements angles = call.machine().DrawUniform(std::ssize(draws));
  for (size_t i = 0; i < draws.size(); ++i) {
    draws[i] = std::sqrt(-2 * std::log1p(-draws[i])) * std::cos(2 * std::numbers::pi * angles[i]);
  }
  results[0].Write(draws);
}

// `leading` stands before the tensor options, and `trailing` after them.
Op& AddFactory(OpTable& table, std::string_view name, std::string_view leading,
               std::string_view trailing = {}) {
  const std::string parameters = fmt::format("{}, *, {}{}", leading, kOptions, trailing);
  const std::string_view base = name.substr(0, name.find('.'));
  Op& op = AddMovement(table, fmt::format("aten.{}({}) -> Tensor", name, parameters), {});
  if (leading.starts_with("Tensor self")) op.Is(Trait::kReadsOnlyShape);
  if (base.find("zeros") != std::string_view::npos) op.Is(Trait::kZeros);
  return op
      .Spelled(fmt::format("{}{}", base.starts_with("new_") ? "." : "torch.", base),
               parameters + ", bool requires_grad=False")
      .Differentiable(0);
}

void AddFilled(OpTable& table) {
  struct Filling {
    std::string_view name, value;
    Kernel kernel;
  };
  // The evaluator shows uninitialized memory as zeros.
  for (const auto& [name, value, kernel] :
       {Filling{"zeros", "", KeepZeros}, Filling{"ones", "", OnesKernel},
        Filling{"full", ", Scalar fill_value", FillWith("fill_value")},
        Filling{"empty", "", KeepZeros}}) {
    const bool is_empty = name == "empty";
    AddFactory(table, is_empty ? "empty.memory_format" : name,
               fmt::format("SymInt[] size{}", value), is_empty ? kFormat : "")
        .Typed(SizedType, StrideUse::kIgnored)
        .Evaluated(kernel);
    AddFactory(table, fmt::format("new_{}", name),
               fmt::format("Tensor self, SymInt[] size{}", value))
        .Typed(SizedType, StrideUse::kIgnored)
        .Evaluated(kernel);
    AddFactory(table, fmt::format("{}_like", name), fmt::format("Tensor self{}", value), kFormat)
        .Typed(LikeType, StrideUse::kPropagated)
        .Evaluated(kernel);
  }
  AddFactory(table, "empty_strided", "SymInt[] size, SymInt[] stride")
      .Typed(SizedType, StrideUse::kIgnored)
      .Evaluated(KeepZeros);
  AddFactory(table, "new_empty_strided", "Tensor self, SymInt[] size, SymInt[] stride")
      .Typed(SizedType, StrideUse::kIgnored)
      .Evaluated(KeepZeros);
  AddFactory(table, "scalar_tensor", "Scalar s")
      .Typed([](const Invocation& call) -> Results { return {Created(call, DType::kFloat32, {})}; },
             StrideUse::kIgnored)
      .Evaluated(FillWith("s"));
}

void AddRandom(OpTable& table, std::string_view name, const Kernel& kernel) {
  AddFactory(table, name, "SymInt[] size")
      .Typed(SizedType, StrideUse::kIgnored)
      .Evaluated(kernel)
      .Random();
  AddFactory(table, fmt::format("{}_like", name), "Tensor self", kFormat)
      .Typed(LikeType, StrideUse::kObserved)  // Draws fill the result in memory order.
      .Evaluated(kernel)
      .Random();
}

Arg ArgumentOr(const Invocation& call, std::string_view name, const Arg& otherwise) {
  return call.has(name) ? call[name] : otherwise;
}

Results RangeType(const Invocation& call) {
  const Args bounds = {ArgumentOr(call, "start", 0), call["end"], ArgumentOr(call, "step", 1)};
  const DType natural = NaturalDType(call, bounds);
  const double step = call.has("step") ? call.number("step") : 1;
  if (step == 0) Fail("the step is zero");
  Size span, length;  // Counted in the step's direction.
  if (natural == DType::kInt64) {
    span = (call.size("end") - call.scope().size(bounds[0])) * (step < 0 ? -1 : 1);
    length = FloorDiv(span - 1, static_cast<int64_t>(std::abs(step))) + 1;
  } else {
    if (!IsFloat(call.dtype("dtype", natural))) GiveUp("the bounds would be truncated");
    const double steps =
        (call.number("end") - (call.has("start") ? call.number("start") : 0)) / step;
    if (!(std::abs(steps) <= 0x1p53)) Fail("the range is not finite");
    span = static_cast<int64_t>(std::floor(steps));
    length = static_cast<int64_t>(std::ceil(steps));
  }
  if (!AssumeLessEqual(0, span)) Fail("the step leads away from the end");
  return {Created(call, natural, {length})};
}

void RangeKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const double start = ToNumber(ArgumentOr(call, "start", 0));
  const double step = ToNumber(ArgumentOr(call, "step", 1));
  Elements elements(results[0].shape[0]);
  for (size_t i = 0; i < elements.size(); ++i) elements[i] = start + step * static_cast<double>(i);
  results[0].Write(elements);
}

void AddRanges(OpTable& table) {
  for (const auto& [name, bounds] :
       {std::pair{"arange", "Scalar end"}, std::pair{"arange.start", "Scalar start, Scalar end"},
        std::pair{"arange.start_step", "Scalar start, Scalar end, Scalar step=1"}}) {
    AddFactory(table, name, bounds).Typed(RangeType, StrideUse::kIgnored).Evaluated(RangeKernel);
  }
  AddMovement(table,
              "prims.iota(SymInt length, *, SymInt start, SymInt step, ScalarType dtype, "
              "Device device, bool requires_grad) -> Tensor",
              {})
      .Typed(
          [](const Invocation& call) -> Results {
            return {Created(call, DType::kInt64, {call.size("length")})};
          },
          StrideUse::kIgnored)
      .Evaluated(RangeKernel);
}

// The nested lists that `torch.tensor` takes.
struct Literal {
  Shape shape;
  Args numbers;  // In row-major order.
};

Literal ReadLiteral(const Invocation& call) {
  Literal literal{.numbers = {call["data"]}};
  while (!literal.numbers.empty() && literal.numbers.front().is_sequence()) {
    const size_t length = literal.numbers.front().items().size();
    Args inner;
    for (const Arg& row : literal.numbers) {
      if (!row.is_sequence() || row.items().size() != length) GiveUp("the data are ragged");
      inner.insert(inner.end(), row.items().begin(), row.items().end());
    }
    literal.shape.push_back(static_cast<int64_t>(length));
    literal.numbers = std::move(inner);
  }
  for (const Arg& number : literal.numbers) {
    const bool is_int_value = number.is<Ref>() && call.scope().type(number.get<Ref>()).value;
    if (!number.is<Size>() && !number.is<Float>() && !number.is<bool>() && !is_int_value) {
      GiveUp("the data are not all numbers");
    }
  }
  return literal;
}

Results LiteralType(const Invocation& call) {
  const auto [shape, numbers] = ReadLiteral(call);
  return {Created(call, NaturalDType(call, numbers), shape)};
}

void LiteralKernel(const Evaluation& call, absl::Span<Tensor> results) {
  Elements elements;
  for (const Arg& number : ReadLiteral(call).numbers) elements.push_back(ToNumber(number));
  results[0].Write(elements);
}

// ATen has no op that takes a list of numbers.
Arg LowerLiteral(Builder& builder, const Invocation& call) {
  const Type type = LiteralType(call).front();
  const auto full = [&](const Shape& shape, const Arg& value) {
    return builder.Emit("full", {Arg::List(shape), value, type.dtype, /*layout=*/Arg(),
                                 Named{Named::Kind::kDevice, type.device}});
  };
  Args items = ReadLiteral(call).numbers;
  if (items.size() <= 1) return full(type.shape, items.empty() ? 0 : items.front());
  if (items.size() > kMaxLoweredElements) GiveUp("the literal is too long to spell out");
  for (Arg& item : items) item = full({1}, item);
  return builder.Reshape(builder.Emit("cat", {Arg::List(items), 0}), type.shape);
}

}  // namespace

void AddCreationOps(OpTable& table) {
  AddFilled(table);
  AddRandom(table, "rand", UniformKernel);
  AddRandom(table, "randn", NormalKernel);
  AddRanges(table);
  AddMovement(
      table, "torch.tensor(Any data, *, ScalarType? dtype=None, Device? device=None) -> Tensor", {})
      .WithOverhead(2)
      .Spelled("torch.tensor",
               "Any data, *, ScalarType? dtype=None, Device? device=None, "
               "bool requires_grad=False, bool pin_memory=False")
      .Typed(LiteralType, StrideUse::kIgnored)
      .Evaluated(LiteralKernel)
      .LoweredAs(LowerLiteral)
      .Differentiable(0);
}

}  // namespace graphopt
