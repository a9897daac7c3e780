// Dropout. One that is off returns its operand itself, and draws nothing.
#include "ops/entries/common/elementwise.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

const Arg& Operand(const Invocation& call) { return call.args().front(); }

double Rate(const Invocation& call) {
  const double p = call.number("p");
  if (!(p >= 0 && p <= 1)) Fail("the rate must be from 0 to 1, not {}", p);
  return p;
}

bool IsOff(const Invocation& call) { return !call.flag("train") || call.number("p") == 0; }

// For native_dropout, None means training.
bool Draws(const Invocation& call) { return !call.has("train") || call.flag("train"); }

Type DroppedType(const Invocation& call, DType dtype) {
  Type result = call.Fresh(dtype, call.input().shape);
  result.strides = PreservedStrides(call.input());
  return result;
}

Results DropoutType(const Invocation& call) {
  Rate(call);
  return {IsOff(call) ? call.input() : DroppedType(call, call.input().dtype)};
}

Arg LowerDropout(Builder& builder, const Invocation& call) {
  if (IsOff(call)) return Operand(call);
  if (CategoryOf(call.input().dtype) < Category::kFloat) GiveUp("native_dropout takes only floats");
  return builder.Emit("native_dropout", {Operand(call), call["p"], true}).items().front();
}

// PyTorch hands an empty input back as it is, so it still requires its gradient under no_grad.
void RequireNoEmptyGradient(const Invocation& call) {
  const Type& input = call.input();
  if (input.requires_grad && !SurelyLessEqual(1, input.numel()))
    GiveUp("its input may be empty, and would then be its result");
}

void NativeDropout(const Evaluation& call, absl::Span<Tensor> results) {
  Elements elements = call.data("input").Read(), mask(elements.size(), 1);
  if (Draws(call)) {
    const double p = Rate(call), scale = p == 1 ? 0 : 1 / (1 - p);
    mask = p == 1 ? Elements(mask.size(), 0) : call.machine().DrawDropoutMask(std::ssize(mask), p);
    for (size_t i = 0; i < elements.size(); ++i) elements[i] *= mask[i] * scale;
  }
  results[0].Write(elements);
  results[1].Write(mask);
}

Arg DropoutGradient(const Pullback& p) {
  if (!Draws(p)) return p.grad();
  return p.grad().Call("native_dropout_backward", p.result(1),
                       Rate(p) == 1 ? 0 : 1 / (1 - Rate(p)));
}

}  // namespace

void AddDropoutOps(OpTable& table) {
  table.Add("aten.dropout(Tensor input, float p, bool train) -> Tensor")
      .Spelled("torch.nn.functional.dropout",
               "Tensor input, float p=0.5, bool training:train=True, bool inplace=False")
      .Typed(DropoutType, StrideUse::kObserved)
      .WithEffects([](const Invocation& call, Effects& effects) {
        effects.random = !IsOff(call);
        if (IsOff(call)) effects.aliases.push_back(Operand(call).get<Ref>().index);
      })
      .NoOpIf(IsOff)
      .LoweredAs([](Builder& builder, const Invocation& call) {
        // native_dropout would also overwrite the history of the input that it hands back.
        if (!IsOff(call)) RequireNoEmptyGradient(call);
        return LowerDropout(builder, call);
      })
      .TrainedAs([](Builder& builder, const Invocation& call) {
        return call.input().numel() == 0 ? Operand(call) : LowerDropout(builder, call);
      });

  table.Add("aten.dropout_(Tensor(a!) self, float p, bool train) -> Tensor(a!)")
      .Spelled("torch.nn.functional.dropout",
               "Tensor input:self, float p=0.5, bool training:train=True, bool inplace=True")
      .Typed([](const Invocation& call) { return Results{call.input()}; }, StrideUse::kObserved)
      .WithEffects([](const Invocation& call, Effects& effects) {
        effects.random = !IsOff(call);
        if (IsOff(call)) effects.writes.clear();
      })
      .NoOpIf(IsOff)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        results[0] = call.data("self");
        results[0].Write(call.data(LowerDropout(call.machine(), call)).Read());
      })
      .TrainedAs([](Builder& builder, const Invocation& call) {
        if (IsOff(call)) return Operand(call);
        return builder.Emit("copy_", {Operand(call), LowerDropout(builder, call)});
      });

  table.Add("aten.native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)")
      .Typed(
          [](const Invocation& call) {
            return Results{DroppedType(call, call.input().dtype), DroppedType(call, DType::kBool)};
          },
          StrideUse::kObserved)
      .WithEffects([](const Invocation& call, Effects& effects) { effects.random = Draws(call); })
      .Evaluated(NativeDropout)
      .Derived("input", DropoutGradient);

  AddElementwise(
      table, "aten.native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor",
      Promotion::kToFloat,
      [](double grad, double mask, double scale) { return grad * mask * scale; })
      .Derived("grad_output",
               [](const Pullback& p) {
                 return p.grad().Call("native_dropout_backward", p["mask"], p["scale"]);
               })
      .ToleratesRounding({"grad_output"});
}

}  // namespace graphopt
