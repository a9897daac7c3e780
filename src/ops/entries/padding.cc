// Padding the last axes of a tensor. The amounts come in pairs, last axis first, and negative ones
// cut elements off.
#include <algorithm>

#include "ops/entries/common/images.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/resampling.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

struct Margin {
  int axis;
  Size before, length, after;

  Size padded() const { return before + length + after; }
};

std::vector<Margin> Margins(const Invocation& call) {
  const Type& self = call.tensor("self");
  const Shape amounts = call.sizes(call.has("pad") ? "pad" : "padding");
  if (amounts.size() % 2 != 0 || std::ssize(amounts) / 2 > self.rank())
    Fail("the padding {} does not fit {}", ToString(amounts), ToString(self.shape));
  std::vector<Margin> margins;
  for (int i = 0, axis = self.rank() - 1; i < std::ssize(amounts); i += 2, --axis)
    margins.push_back({axis, amounts[i], self.shape[axis], amounts[i + 1]});
  return margins;
}

Shape PaddedShape(const Invocation& call) {
  Shape shape = call.tensor("self").shape;
  for (const Margin& margin : Margins(call)) {
    if (!AssumeLessEqual(0, Min(margin.before, 0) + margin.length + Min(margin.after, 0)))
      GiveUp("it cuts off more than axis {} has", margin.axis);
    shape[margin.axis] = margin.padded();
  }
  return shape;
}

// The part of `self` that is kept.
Term Cropped(Term x, const std::vector<Margin>& margins) {
  for (const auto& [axis, before, length, after] : margins) {
    const Size start = Max(before * -1, 0), end = length + Min(after, 0);
    if (start != 0 || end != length) x = x.Call("slice.Tensor", axis, start, end);
  }
  return x;
}

Results ConstantType(const Invocation& call) {
  const Type& self = call.tensor("self");
  const Shape amounts = call.sizes("pad");
  Type result = call.Fresh(self.dtype, PaddedShape(call));
  result.strides = SuggestedStrides(result.shape, self);
  if (std::ranges::any_of(amounts, [](const Size& n) { return SurelyLessEqual(1, n); }))
    return {result};
  Type kept = self;  // If nothing is added, the result is a clone of what is kept.
  kept.shape = result.shape;
  kept = CopyOf(kept);
  if (!std::ranges::all_of(amounts, [](const Size& n) { return SurelyLessEqual(n, 0); }) &&
      !SameStrides(kept, result)) {
    GiveUp("its strides depend on whether it adds anything");
  }
  return {kept};
}

void ConstantKernel(const Evaluation& call, absl::Span<Tensor> results) {
  Tensor inner = results[0];
  inner.Write(Elements(CountElements(inner.shape), call.number("value")));
  const std::vector<Margin> margins = Margins(call);
  const Tensor kept = call.data(Cropped({call.machine(), call["self"]}, margins));
  for (const Margin& margin : margins)
    inner = inner.Narrow(margin.axis, Max(margin.before, 0).constant(), kept.shape[margin.axis]);
  inner.Write(kept.Read());
}

Arg ConstantGradient(const Pullback& p) {
  Shape amounts = p.sizes("pad");
  for (Size& amount : amounts) amount *= -1;
  return p.grad().Call("constant_pad_nd", Arg::List(amounts));
}

bool AddsNothing(const Invocation& call) {
  return call.text("mode") == "constant" &&
         std::ranges::all_of(call["pad"].items(), [](const Arg& n) { return n == Arg(0); });
}

bool Reflects(const Invocation& call) { return call.op().name.starts_with("reflection"); }

Type EdgeType(const Invocation& call) {
  RequireNoCpuAutocast(call);
  const std::vector<Margin> margins = Margins(call);
  if (std::ssize(margins) != ImageRank(call)) Fail("it takes {} amounts", 2 * ImageRank(call));
  Shape image;
  for (const Margin& margin : margins) {
    if (Reflects(call) && !AssumeLessEqual(Max(margin.before, margin.after) + 1, margin.length))
      Fail("axis {} is too short to be reflected that far", margin.axis);
    if (!AssumeLessEqual(1, margin.padded())) GiveUp("the result is empty");
    image.insert(image.begin(), margin.padded());
  }
  return WithImage(call, image);
}

Sources EdgeSources(const Term& x, const Invocation& call, const Margin& margin) {
  if (margin.before == 0 && margin.after == 0) return {};
  const Term place = Iota(x, margin.padded()) - margin.before;
  const Size last = margin.length - 1;
  if (!Reflects(call)) return {{place.Call("clamp", 0, last)}};
  return {{-(place.Call("abs") - last).Call("abs") + last}};
}

void AddEdgePadding(OpTable& table, const std::string& name, int rank) {
  const std::string parameters = fmt::format("Tensor self, SymInt[{}] padding", 2 * rank);
  Define(table, fmt::format("aten.{}({}) -> Tensor", name, parameters), EdgeType,
         [](Term x, const Invocation& call) {
           for (const Margin& margin : Margins(call))
             x = Resample(x, margin.axis, EdgeSources(x, call, margin));
           return x;
         })
      .Derived("self", [name](const Pullback& p) {
        return p.grad().Call(name + "_backward", p["self"], p["padding"]);
      });
  Define(
      table, fmt::format("aten.{}_backward(Tensor grad_output, {}) -> Tensor", name, parameters),
      [](const Invocation& call) {
        CheckShape(call, "grad_output", EdgeType(call).shape);
        return WithImage(call, InputImage(call));
      },
      [](const Term& grad, const Invocation& call) {
        Term sum = AtLeastFloat32(grad);
        for (const Margin& margin : Margins(call))
          sum = ResampleBack(sum, margin.axis, margin.length, EdgeSources(sum, call, margin));
        return sum;
      });
}

Term WrapAround(const Term& self, const Invocation& call) {
  Term x = self;
  for (const Margin& margin : Margins(call)) {
    if (!SurelyLessEqual(0, Min(margin.before, margin.after))) GiveUp("it may cut elements off");
    if (!AssumeLessEqual(Max(margin.before, margin.after), margin.length))
      Fail("the padding wraps around axis {} more than once", margin.axis);
    const Term tail = x.Call("slice.Tensor", margin.axis, margin.length - margin.before);
    x = ListOf({tail, x, x.Call("slice.Tensor", margin.axis, 0, margin.after)})
            .Call("cat", margin.axis);
  }
  return Contiguous(x);
}

Term Pad(const Term& x, const Invocation& call) {
  const std::string_view mode = call.text("mode");
  if (mode == "constant")
    return x.Call("constant_pad_nd", call["pad"], call.has("value") ? call["value"] : Arg(0));
  const int rank = static_cast<int>(Margins(call).size()), others = x.type().rank() - rank;
  if (mode != "reflect" && mode != "replicate" && mode != "circular")
    Fail("unknown mode '{}'", mode);
  if (call.flag("value")) Fail("the mode '{}' takes no value", mode);
  if (rank < 1 || rank > 3 || others < 1 || others > 2)
    GiveUp("the mode '{}' pads one to three axes, after one or two others", mode);
  if (mode == "circular") return WrapAround(x, call);
  return x.Call(fmt::format("{}_pad{}d", mode == "reflect" ? "reflection" : "replication", rank),
                call["pad"]);
}

}  // namespace

void AddPaddingOps(OpTable& table) {
  AddMovement(table, "aten.constant_pad_nd(Tensor self, SymInt[] pad, Scalar value=0) -> Tensor")
      .Typed(ConstantType, StrideUse::kPropagated)
      .Evaluated(ConstantKernel)
      .Derived("self", ConstantGradient)
      .Is(Trait::kSavesNoOperand);
  for (const char* kind : {"reflection", "replication"}) {
    for (const int rank : {1, 2, 3})
      AddEdgePadding(table, fmt::format("{}_pad{}d", kind, rank), rank);
  }
  Define(table,
         "aten.pad(Tensor self, SymInt[] pad, str mode='constant', float? value=None) -> Tensor",
         Pad)
      .Spelled("torch.nn.functional.pad")
      .Strides(StrideUse::kPropagated)
      .NoOpIf(AddsNothing);
}

}  // namespace graphopt
