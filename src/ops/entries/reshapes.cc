// Ops that give the same elements, in the same row-major order, another shape.
#include <algorithm>
#include <numeric>
#include <ranges>

#include "ops/entries/common/movement.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/geometry.h"

namespace graphopt {
namespace {

Results ViewType(const Invocation& call) {
  const Type& self = call.tensor("self");
  Type view = self;
  view.shape = ResolveShape(self, call.sizes("size"));
  std::optional<Shape> strides = ViewStrides(self, view.shape);
  if (!strides) {
    if (!self.numel().is_constant() || !std::ranges::all_of(self.strides, &Size::is_constant)) {
      GiveUp("only some sizes let {} be viewed as {}", ToString(self), ToString(view.shape));
    }
    Fail("the strides of {} allow no view as {}; use reshape", ToString(self),
         ToString(view.shape));
  }
  view.strides = *std::move(strides);
  return {view};
}

Results ReshapeType(const Invocation& call) {
  Type self = call.tensor("self");
  Shape shape = ResolveShape(self, call.sizes("shape"));
  std::optional<Shape> strides = ViewStrides(self, shape);
  if (!strides) return {call.Fresh(self.dtype, std::move(shape))};
  self.shape = std::move(shape);
  self.strides = *std::move(strides);
  return {self};
}

void ReshapeKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Shape shape(results[0].shape.begin(), results[0].shape.end());
  (ViewStrides(call.tensor("self"), shape) ? ShareStorage : CopySelf)(call, results);
}

Arg BatchReshape(Builder& builder, const Siblings& siblings) {
  const Shape shape = ReshapeType(siblings).front().shape;
  return builder.Reshape(siblings.Stacked("self"), StackedShape(siblings, shape));
}

Arg Flatten(Builder& builder, const Invocation& call) {
  Shape shape = call.tensor("self").shape;
  const int first = call.axis("start_dim"), last = call.axis("end_dim");
  if (first > last) Fail("start_dim {} comes after end_dim {}", first, last);
  if (shape.empty()) return builder.Reshape(call["self"], {1});
  shape[first] = Product(Shape(shape.begin() + first, shape.begin() + last + 1));
  shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
  return builder.Reshape(call["self"], shape);
}

Arg Unflatten(Builder& builder, const Invocation& call) {
  Shape shape = call.tensor("self").shape;
  const int axis = call.axis("dim");
  if (shape.empty()) Fail("a 0-d tensor has no axis to unflatten");
  if (call["sizes"].items().empty()) Fail("the list of sizes is empty");
  const Type line = Type::Tensor(call.tensor("self").dtype, {shape[axis]});
  const Shape sizes = ResolveShape(line, call.sizes("sizes"));
  shape.insert(shape.erase(shape.begin() + axis), sizes.begin(), sizes.end());
  return DistinctView(builder, call["self"], builder.Reshape(call["self"], shape));
}

// `op` with the shape of `other` as its argument.
Expansion ShapedLikeOther(std::string_view op) {
  return [op](Builder& builder, const Invocation& call) {
    return builder.Emit(op, {call["self"], Arg::List(call.tensor("other").shape)});
  };
}

// Those of the axes that a squeeze names which have length one, in increasing order.
std::vector<int> SqueezedAxes(const Invocation& call) {
  const Type& self = call.tensor("self");
  std::vector<int> axes(self.rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (call.has("dim")) {
    axes = call["dim"].is_sequence() ? call.axes("dim") : std::vector{call.axis("dim")};
  }
  std::erase_if(axes, [&](int axis) {
    if (self.rank() == 0) return true;
    const Truth is_one = ProveEqual(self.shape[axis], 1);
    if (is_one == Truth::kUnknown) GiveUp("the size {} may or may not be one", self.shape[axis]);
    return is_one == Truth::kNo;
  });
  std::ranges::sort(axes);
  return axes;
}

Results SqueezeType(const Invocation& call) {
  Type view = call.tensor("self");
  const std::vector<int> axes = SqueezedAxes(call);
  for (const int axis : axes | std::views::reverse) {
    view.shape.erase(view.shape.begin() + axis);
    view.strides.erase(view.strides.begin() + axis);
  }
  return {view};
}

Arg Squeeze(Builder& builder, const Invocation& call) {
  const std::vector<int> axes = SqueezedAxes(call);
  if (axes.empty()) return builder.Emit("alias", {call["self"]});
  return builder.Emit("squeeze.dims", {call["self"], Arg::List(axes)});
}

Arg BatchSqueeze(Builder& builder, const Siblings& siblings) {
  std::vector<int> axes = SqueezedAxes(siblings);
  for (int& axis : axes) ++axis;
  return builder.Emit("squeeze.dims", {siblings.Stacked("self"), Arg::List(axes)});
}

Results UnsqueezeType(const Invocation& call) {
  Type view = call.tensor("self");
  const int axis = call.axis("dim");
  const Size stride = axis < view.rank() ? view.shape[axis] * view.strides[axis] : 1;
  view.shape.insert(view.shape.begin() + axis, 1);
  view.strides.insert(view.strides.begin() + axis, stride);
  return {view};
}

Arg BatchUnsqueeze(Builder& builder, const Siblings& siblings) {
  return builder.Emit("unsqueeze", {siblings.Stacked("self"), siblings.axis("dim") + 1});
}

}  // namespace

void AddReshapeOps(OpTable& table) {
  AddRearrangement(table, "aten.view(Tensor(a) self, SymInt[] size) -> Tensor(a)")
      .Maps(LayoutKind::kReshape)
      .Typed(ViewType, StrideUse::kObserved)
      .Evaluated(ShareStorage)
      .NoOpIf(KeepsShape);
  table.Add("aten.view.dtype(Tensor(a) self, ScalarType dtype) -> Tensor(a)");
  // PyTorch's schema hides this alias from autograd.
  AddRearrangement(table, "aten._unsafe_view(Tensor(a) self, SymInt[] size) -> Tensor(a)")
      .Maps(LayoutKind::kReshape)
      .Typed(ViewType, StrideUse::kObserved)
      .Evaluated(ShareStorage);
  AddMovement(table, "aten.view_as(Tensor(a) self, Tensor other) -> Tensor(a)")
      .NormalizedAs(ShapedLikeOther("view"));

  AddRearrangement(table, "aten.reshape(Tensor(a) self, SymInt[] shape) -> Tensor(a)")
      .Maps(LayoutKind::kReshape)
      .Typed(ReshapeType, StrideUse::kViewOrCopy)
      .Evaluated(ReshapeKernel)
      .NoOpIf(KeepsShape)
      .Batched(Family::kView, BatchReshape);
  AddMovement(table, "aten.reshape_as(Tensor(a) self, Tensor other) -> Tensor(a)")
      .Strides(StrideUse::kViewOrCopy)
      .NormalizedAs(ShapedLikeOther("reshape"));
  AddMovement(table,
              "aten.flatten.using_ints(Tensor(a) self, Axis start_dim=0, Axis end_dim=-1) "
              "-> Tensor(a)")
      .Strides(StrideUse::kViewOrCopy)
      .NormalizedAs(Flatten);
  AddView(table, "aten.unflatten.int(Tensor(a) self, Axis dim, SymInt[] sizes) -> Tensor(a)")
      .NormalizedAs(Unflatten);

  AddView(table, "aten.squeeze(Tensor(a) self) -> Tensor(a)").NormalizedAs(Squeeze);
  AddView(table, "aten.squeeze.dim(Tensor(a) self, Axis dim) -> Tensor(a)").NormalizedAs(Squeeze);
  AddRearrangement(table, "aten.squeeze.dims(Tensor(a) self, Axis[] dim) -> Tensor(a)")
      .Maps(LayoutKind::kReshape)
      .Typed(SqueezeType, StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .NoOpIf(KeepsShape)
      .Batched(Family::kView, BatchSqueeze);
  AddRearrangement(table, "aten.unsqueeze(Tensor(a) self, NewAxis dim) -> Tensor(a)")
      .Maps(LayoutKind::kReshape)
      .Typed(UnsqueezeType, StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .Batched(Family::kView, BatchUnsqueeze);
}

}  // namespace graphopt
