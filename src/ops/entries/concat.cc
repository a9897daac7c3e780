// Ops that copy tensors, or parts of one, side by side.
#include <algorithm>

#include "ir/long_sizes.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"
#include "ops/geometry.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// cat takes an empty vector beside operands of any shape.
bool IsLegacyEmpty(const Type& type) { return type.shape == Shape{0}; }

// Checks `operand` against `shape` on every axis but `free_axis`, and prefers constant sizes.
void Unify(Shape& shape, const Type& operand, int free_axis) {
  if (operand.shape.size() != shape.size()) {
    if (free_axis >= 0 && operand.rank() == 1 && !SurelyLessEqual(1, operand.shape[0])) {
      GiveUp("{} can be concatenated only if it is empty", ToString(operand));
    }
    Fail("{} cannot be concatenated to operands with {} axes", ToString(operand), shape.size());
  }
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (axis == free_axis) continue;
    if (!AssumeEqual(shape[axis], operand.shape[axis])) {
      Fail("{} cannot be concatenated to operands whose axis {} has length {}", ToString(operand),
           axis, shape[axis]);
    }
    if (operand.shape[axis].is_constant()) shape[axis] = operand.shape[axis];
  }
}

// The result has the operands' common dtype, and is channels-last if they all are.
Type Joined(const Invocation& call, const Shape& shape) {
  Type result = call.Fresh(call.input().dtype, shape);
  bool is_channels_last = true;
  for (const Arg& item : call["tensors"].items()) {
    const Type& operand = call.scope().tensor(item);
    result.dtype = PromoteTypes(result.dtype, operand.dtype);
    is_channels_last = is_channels_last && SuggestsChannelsLast(operand);
  }
  if (is_channels_last) result.strides = ChannelsLastStrides(shape);
  return result;
}

Results CatType(const Invocation& call) {
  Shape shape = call.input().shape;
  if (shape.empty()) Fail("0-d tensors cannot be concatenated");
  if (IsLegacyEmpty(call.input())) {
    if (call.size("dim") != 0 && call.size("dim") != -1) GiveUp("empty vectors take any axis");
    return {Joined(call, shape)};
  }
  const int axis = call.axis("dim");
  Shape lengths;
  for (const Arg& item : call["tensors"].items()) {
    const Type& operand = call.scope().tensor(item);
    if (IsLegacyEmpty(operand)) continue;
    Unify(shape, operand, axis);
    lengths.push_back(operand.shape[axis]);
  }
  shape[axis] = Sum(std::move(lengths));
  return {Joined(call, shape)};
}

Results StackType(const Invocation& call) {
  Shape shape = call.input().shape;
  const int axis = call.axis("dim");
  const Args& operands = call["tensors"].items();
  for (const Arg& item : operands) Unify(shape, call.scope().tensor(item), -1);
  // Unless the new axis is the last, PyTorch concatenates on the next one and splits that in two.
  const bool is_last = axis == std::ssize(shape);
  Shape concatenated = shape;
  if (!is_last) concatenated[axis] *= std::ssize(operands);
  Type result = Joined(call, concatenated);
  shape.insert(shape.begin() + axis, std::ssize(operands));
  result.strides = is_last ? ContiguousStrides(shape) : ViewStrides(result, shape).value();
  result.shape = std::move(shape);
  return {result};
}

// An operand that lacks the axis is one element thick.
void ConcatKernel(const Evaluation& call, absl::Span<Tensor> results) {
  if (CountElements(results[0].shape) == 0) return;
  const int axis = call.axis("dim");
  int64_t start = 0;
  for (const Arg& item : call["tensors"].items()) {
    const Tensor operand = call.data(item);
    if (CountElements(operand.shape) == 0) continue;
    const int64_t length =
        operand.shape.size() == results[0].shape.size() ? operand.shape[axis] : 1;
    results[0].Narrow(axis, start, length).Write(operand.Read());
    start += length;
  }
}

Arg CatGradient(const Pullback& p) {
  if (IsLegacyEmpty(p.input())) return {};
  const Args& operands = p.args().front().items();
  const auto is_skipped = [&](size_t i) { return IsLegacyEmpty(p.scope().tensor(operands[i])); };
  const int axis = p.axis("dim");
  Shape sizes;
  for (size_t i = 0; i < operands.size(); ++i) {
    sizes.push_back(is_skipped(i) ? 0 : p.scope().tensor(operands[i]).shape[axis]);
  }
  Args parts = p.grad().Call("split_with_sizes", Arg::List(sizes), axis).items();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (is_skipped(i)) parts[i] = {};
  }
  return Arg::List(parts);
}

// The operands, with new leading axes where they have fewer than `rank`.
Arg OperandsOfRank(Builder& builder, const Invocation& call, int rank) {
  Args operands = call["tensors"].items();
  if (operands.empty()) Fail("the list of tensors is empty");
  for (Arg& operand : operands) {
    while (builder.tensor(operand).rank() < rank) operand = builder.Emit("unsqueeze", {operand, 0});
  }
  return Arg::List(operands);
}

Results RepeatType(const Invocation& call) {
  const Type& self = call.tensor("self");
  Shape shape = call.sizes("repeats");
  const int added = static_cast<int>(shape.size()) - self.rank();
  if (added < 0) Fail("{} needs at least {} repeats", ToString(self), self.rank());
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (!AssumeLessEqual(0, shape[axis])) Fail("an axis cannot repeat {} times", shape[axis]);
    if (axis >= added) shape[axis] *= self.shape[axis - added];
  }
  return {call.Fresh(self.dtype, std::move(shape))};
}

// Reads through a view that has an axis of stride zero before each of the operand's.
void RepeatKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Dims repeats = call.integers("repeats");
  Tensor tiles = call.data("self");
  const size_t added = repeats.size() - tiles.shape.size();
  for (size_t axis = repeats.size(); axis-- > 0;) {
    const auto place = static_cast<ptrdiff_t>(std::max(axis, added) - added);
    tiles.shape.insert(tiles.shape.begin() + place, repeats[axis]);
    tiles.strides.insert(tiles.strides.begin() + place, 0);
  }
  results[0].Write(tiles.Read());
}

Arg RepeatGradient(const Pullback& p) {
  const Shape repeats = p.sizes("repeats");
  if (repeats.empty()) return p.grad();
  Shape tile = p.input().shape, tiled;
  tile.insert(tile.begin(), repeats.size() - tile.size(), 1);
  std::vector<size_t> axes;
  for (size_t axis = 0; axis < repeats.size(); ++axis) {
    axes.push_back(tiled.size());
    tiled.insert(tiled.end(), {repeats[axis], tile[axis]});
  }
  return p.grad().Reshape(tiled).Call("sum.dim_IntList", Arg::List(axes)).Reshape(p.input().shape);
}

Arg RollAxis(Builder& builder, const Arg& x, const Size& shift, int axis) {
  const Shape shape = builder.tensor(x).shape;
  const Size& length = shape[axis];
  const Size cut = Mod(length - shift, Max(length, 1));
  const Arg tail = builder.Emit("slice.Tensor", {x, axis, cut, length});
  const Arg head = builder.Emit("slice.Tensor", {x, axis, 0, cut});
  const Arg rolled = builder.Emit("cat", {Arg::List({tail, head}), axis});
  if (builder.tensor(rolled).shape == shape) return rolled;
  return builder.Emit("reshape", {rolled, Arg::List(shape)});  // The lengths add up to the whole.
}

Arg Roll(Builder& builder, const Invocation& call) {
  const Type& self = call.tensor("self");
  const Shape shifts = call.sizes("shifts");
  const Dims axes = call.integers("dims");
  if (shifts.size() != std::max<size_t>(axes.size(), 1)) {
    Fail("there are {} shifts for {} axes", shifts.size(), axes.size());
  }
  if (self.rank() == 0 && !axes.empty()) Fail("a 0-d tensor has no axis to roll");
  if (self.device != "cpu" && !self.is_contiguous()) GiveUp("the strides depend on the device");
  Arg x = call["self"];
  if (self.numel() == 0) return builder.Emit("clone", {x});
  if (axes.empty()) {
    const Arg flat = builder.Reshape(x, {self.numel()});
    return builder.Reshape(RollAxis(builder, flat, shifts[0], 0), self.shape);
  }
  for (size_t i = 0; i < axes.size(); ++i) {
    x = RollAxis(builder, x, shifts[i], WrapAxis(axes[i], self.rank()));
  }
  return x;
}

}  // namespace

void AddConcatOps(OpTable& table) {
  AddMovement(table, "aten.cat(Tensor[] tensors, Axis dim=0) -> Tensor", {"tensors"})
      .Is(Trait::kConcat, Trait::kSavesNoOperand)
      .Spelled("torch.concat")
      .Spelled("aten.concat")
      .Spelled("aten.concat.default")
      .Spelled("torch.concatenate")
      .Spelled("aten.concatenate")
      .Spelled("aten.concatenate.default")
      .Typed(CatType, StrideUse::kChannelsLast)
      .Evaluated(ConcatKernel)
      .Derived("tensors", CatGradient);
  AddMovement(table, "aten.stack(Tensor[] tensors, NewAxis dim=0) -> Tensor", {"tensors"})
      .Is(Trait::kConcat, Trait::kSavesNoOperand)
      .Typed(StackType, StrideUse::kChannelsLast)
      .Evaluated(ConcatKernel)
      .Derived("tensors",
               [](const Pullback& p) { return p.grad().Call("unbind.int", p.axis("dim")); });
  AddMovement(table, "aten.hstack(Tensor[] tensors) -> Tensor", {"tensors"})
      .Strides(StrideUse::kChannelsLast)
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        const int axis = call.input().rank() <= 1 ? 0 : 1;
        return builder.Emit("cat", {OperandsOfRank(builder, call, 1), axis});
      });
  AddMovement(table, "aten.vstack(Tensor[] tensors) -> Tensor", {"tensors"})
      .Strides(StrideUse::kChannelsLast)
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return builder.Emit("cat", {OperandsOfRank(builder, call, 2), 0});
      });
  AddMovement(table, "aten.repeat(Tensor self, SymInt[] repeats) -> Tensor")
      .Typed(RepeatType, StrideUse::kIgnored)
      .Evaluated(RepeatKernel)
      .Derived("self", RepeatGradient);
  AddMovement(table, "aten.roll(Tensor self, SymInt[1] shifts, int[1] dims=[]) -> Tensor")
      .Strides(StrideUse::kChannelsLast)
      .LoweredAs(Roll);
}

}  // namespace graphopt
