// Softmax, its logarithm, and their gradients.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/entries/common/lanes.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

Results SoftmaxType(const Invocation& call) {
  call.axis("dim");
  const DType dtype =
      call.flag("half_to_float") ? DType::kFloat32 : call.dtype("dtype", call.input().dtype);
  if (!IsFloat(dtype) && call.input().numel() != 0) Fail("it takes no {} operand", Name(dtype));
  return {call.Fresh(dtype, call.input().shape)};
}

// A lane that is masked out altogether gives zeros, not NaN.
void SafeSoftmax(Elements& lane) {
  if (std::ranges::count(lane, -std::numeric_limits<double>::infinity()) < std::ssize(lane)) {
    return Softmax(lane);
  }
  std::ranges::fill(lane, 0);
}

Op& AddSoftmax(OpTable& table, std::string_view schema, void (*transform)(Elements&)) {
  return table.Add(schema)
      .Typed(SoftmaxType, StrideUse::kIgnored)
      .Evaluated([transform](const Evaluation& call, absl::Span<Tensor> results) {
        const Arg self = call.machine().Cast(call["self"], results[0].dtype);
        Lanes lanes = ReadLanes(call.data(self), WorkingAxes(call));
        std::ranges::for_each(lanes, transform);
        WriteLanes(results[0], WorkingAxes(call), lanes);
      })
      .Is(Trait::kReduction)
      .WithOverhead(2)
      .Batched(Family::kReduction, BatchAlongAxes);
}

DerivativeRule GradientBy(std::string kernel) {
  return [kernel = std::move(kernel)](const Pullback& p) {
    return p.grad().Call(kernel, p.result(), p["dim"], p.result().type().dtype);
  };
}

// Adds the op `name` that users call, and the primitive `_name` that it lowers to.
void AddWithPrimitive(OpTable& table, std::string_view name, void (*transform)(Elements&)) {
  const Op& primitive =
      AddSoftmax(table,
                 fmt::format("aten._{}(Tensor self, Axis dim, bool half_to_float) -> Tensor", name),
                 transform)
          .Derived("self", GradientBy(fmt::format("_{}_backward_data", name)))
          .Is(Trait::kSavesNoOperand);
  AddSoftmax(
      table,
      fmt::format("aten.{}.int(Tensor self, Axis dim, ScalarType? dtype=None) -> Tensor", name),
      transform)
      .Spelled(fmt::format("torch.nn.functional.{}", name),
               "Tensor input:self, Axis dim, int _stacklevel=3, ScalarType? dtype=None")
      .UnderAutocast(Autocast::kFloat32OnGpu)
      .Is(Trait::kSavesNoOperand)
      .LoweredAs([&primitive](Builder& builder, const Invocation& call) {
        const DType dtype =
            call.dtype("dtype", AutocastDType(call.op(), call.mode(), call.input()));
        return builder.Emit(primitive,
                            {builder.Cast(call["self"], dtype), call.axis("dim"), false});
      });
}

Results GradientType(const Invocation& call) {
  call.axis("dim");
  const Type& grad = call.tensor("grad_output");
  // Only a GPU fuses the cast from float16, and then its gradient undoes it.
  const bool was_half = grad.device != "cpu" && grad.dtype == DType::kFloat32 &&
                        call["input_dtype"] == Arg(DType::kFloat16);
  return {call.Fresh(was_half ? DType::kFloat16 : grad.dtype, grad.shape)};
}

// `transform` turns a lane of the output's gradient into the input's, given the output's lane.
// Where one class is all but certain the terms cancel, so it rounds them as PyTorch's kernels do.
Op& AddGradient(OpTable& table, std::string_view name,
                void (*transform)(Elements& grad, const Elements& output, DType working)) {
  return table
      .Add(fmt::format(
          "aten.{}(Tensor grad_output, Tensor output, Axis dim, ScalarType input_dtype) -> Tensor",
          name))
      .Typed(GradientType, StrideUse::kIgnored)
      .Evaluated([transform](const Evaluation& call, absl::Span<Tensor> results) {
        const std::vector<int> axes = WorkingAxes(call);
        Lanes grads = ReadLanes(call.data("grad_output"), axes);
        const Lanes outputs = ReadLanes(call.data("output").BroadcastTo(results[0].shape), axes);
        const DType working = std::max(results[0].dtype, DType::kFloat32);
        for (size_t i = 0; i < grads.size(); ++i) transform(grads[i], outputs[i], working);
        WriteLanes(results[0], axes, grads);
      });
}

}  // namespace

void AddSoftmaxOps(OpTable& table) {
  AddWithPrimitive(table, "softmax", Softmax);
  AddWithPrimitive(table, "log_softmax", LogSoftmax);
  AddSoftmax(table, "aten._safe_softmax(Tensor self, Axis dim, ScalarType? dtype=None) -> Tensor",
             SafeSoftmax)
      .Derived("self", GradientBy("_softmax_backward_data"));

  AddGradient(table, "_softmax_backward_data",
              [](Elements& grad, const Elements& output, DType working) {
                const double expected = RoundTo(working, Dot(grad, output));
                for (size_t i = 0; i < grad.size(); ++i) grad[i] = output[i] * (grad[i] - expected);
              })
      .ToleratesRounding({"grad_output", "output"});
  AddGradient(table, "_log_softmax_backward_data",
              [](Elements& grad, const Elements& output, DType working) {
                const double total = RoundTo(working, Sum(grad));
                for (size_t i = 0; i < grad.size(); ++i)
                  grad[i] -= RoundTo(working, RoundTo(working, std::exp(output[i])) * total);
              })
      .ToleratesRounding({"grad_output"});
}

}  // namespace graphopt
