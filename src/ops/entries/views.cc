// Views that reorder, repeat or leave out elements.
#include <algorithm>
#include <numeric>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/geometry.h"

namespace graphopt {
namespace {

Results SelfType(const Invocation& call) { return {call.tensor("self")}; }

Results PermuteType(const Invocation& call) {
  const Type& self = call.tensor("self");
  if (std::ssize(call["dims"].items()) != self.rank()) {
    Fail("{} axes cannot order those of {}", call["dims"].items().size(), ToString(self));
  }
  const std::vector<int> order = call.axes("dims");
  Type view = self;
  for (int axis = 0; axis < self.rank(); ++axis) {
    view.shape[axis] = self.shape[order[axis]];
    view.strides[axis] = self.strides[order[axis]];
  }
  return {view};
}

Arg BatchPermute(Builder& builder, const Siblings& siblings) {
  std::vector<int> order = {0};
  for (const int axis : siblings.axes("dims")) order.push_back(axis + 1);
  return builder.Permute(siblings.Stacked("self"), order);
}

Arg Unpermute(Builder& builder, const Invocation& call, size_t /*result*/, const Arg& values) {
  const std::vector<int> order = call.axes("dims");
  std::vector<int> back(order.size());
  for (int place = 0; place < std::ssize(order); ++place) back[order[place]] = place;
  return builder.Permute(values, back);
}

// The permute that takes each axis of `from` to its place in `to`, and keeps the rest in order.
Arg MoveAxes(Builder& builder, const Invocation& call, const std::vector<int>& from,
             const std::vector<int>& to) {
  if (from.size() != to.size()) Fail("{} axes cannot move to {} places", from.size(), to.size());
  std::vector<int> order(call.tensor("self").rank());
  int staying = 0;
  for (int place = 0; place < std::ssize(order); ++place) {
    if (const auto moved = std::ranges::find(to, place); moved != to.end()) {
      order[place] = from[moved - to.begin()];
      continue;
    }
    while (std::ranges::count(from, staying) > 0) ++staying;
    order[place] = staying++;
  }
  return builder.Emit("permute", {call["self"], Arg::List(order)});
}

Arg SwapAxes(Builder& builder, const Invocation& call, int a, int b) {
  return MoveAxes(builder, call, {a, b}, {b, a});
}

Arg ReverseAxes(Builder& builder, const Invocation& call) {
  std::vector<int> order(call.tensor("self").rank());
  std::iota(order.rbegin(), order.rend(), 0);
  return builder.Emit("permute", {call["self"], Arg::List(order)});
}

void AddPermutations(OpTable& table) {
  AddRearrangement(table, "aten.permute(Tensor(a) self, Axis[] dims) -> Tensor(a)", Unpermute)
      .Maps(LayoutKind::kPermute)
      .Typed(PermuteType, StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .NoOpIf([](const Invocation& call) { return std::ranges::is_sorted(call.axes("dims")); })
      .Batched(Family::kView, BatchPermute);
  AddView(table, "aten.transpose.int(Tensor(a) self, Axis dim0, Axis dim1) -> Tensor(a)")
      .Spelled("torch.swapdims")
      .Spelled(".swapdims")
      .Spelled("torch.swapaxes", "Tensor self, int axis0:dim0, int axis1:dim1")
      .Spelled(".swapaxes", "Tensor self, int axis0:dim0, int axis1:dim1")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return SwapAxes(builder, call, call.axis("dim0"), call.axis("dim1"));
      });
  AddView(table, "aten.t(Tensor(a) self) -> Tensor(a)")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        const int rank = call.tensor("self").rank();
        if (rank > 2) Fail("t takes at most 2 axes, not {}", rank);
        return ReverseAxes(builder, call);
      });
  AddView(table, "aten.numpy_T(Tensor(a) self) -> Tensor(a)")
      .Spelled("builtins.getattr", "Tensor self, str name='T'")
      .NormalizedAs(ReverseAxes);
  AddView(table, "aten.mT(Tensor(a) self) -> Tensor(a)")
      .Spelled("builtins.getattr", "Tensor self, str name='mT'")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        const int rank = call.tensor("self").rank();
        if (rank == 1) Fail("mT needs a matrix, not a vector");
        return SwapAxes(builder, call, rank - 2, rank - 1);
      });
  AddView(table, "aten.movedim.int(Tensor(a) self, Axis source, Axis destination) -> Tensor(a)")
      .Spelled("torch.moveaxis")
      .Spelled(".moveaxis")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return MoveAxes(builder, call, {call.axis("source")}, {call.axis("destination")});
      });
  AddView(table,
          "aten.movedim.intlist(Tensor(a) self, Axis[] source, Axis[] destination) -> Tensor(a)")
      .Spelled("torch.moveaxis")
      .Spelled(".moveaxis")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return MoveAxes(builder, call, call.axes("source"), call.axes("destination"));
      });
}

Results ExpandType(const Invocation& call) {
  const Type& self = call.tensor("self");
  const Shape request = call.sizes("size");
  const auto refuse = [&] { Fail("{} cannot expand to {}", ToString(self), ToString(request)); };
  const int added = static_cast<int>(request.size()) - self.rank();
  if (added < 0) refuse();
  Type view = self;
  view.shape.insert(view.shape.begin(), added, 1);
  view.strides.insert(view.strides.begin(), added, 0);
  for (int axis = view.rank(); axis-- > 0;) {
    Size& size = view.shape[axis];
    if (request[axis] == -1 && axis >= added) continue;
    if (SurelyLessEqual(request[axis], -1)) refuse();
    if (request[axis] == size) {
      const bool is_inner = axis < added && axis + 1 < view.rank();
      if (is_inner) view.strides[axis] = view.shape[axis + 1] * view.strides[axis + 1];
      continue;
    }
    if (size == 1) {
      view.strides[axis] = 0;
    } else if (ProveEqual(size, 1) != Truth::kNo) {
      GiveUp("the size {} may or may not be one", size);
    } else if (!AssumeEqual(size, request[axis])) {
      refuse();
    }
    size = request[axis];
  }
  return {view};
}

Arg BatchExpand(Builder& builder, const Siblings& siblings) {
  const Type result = ExpandType(siblings).front();
  return builder.Expand(StackedToRank(builder, siblings, "self", result.rank()),
                        StackedShape(siblings, result.shape));
}

Results SelectType(const Invocation& call) {
  // The type does not depend on the index, which may be known only at run time.
  try {
    ResolveSelect(call);
  } catch (const Undecided&) {
    const Ref* index = call["index"].get_if<Ref>();
    if (index != nullptr && !call.scope().type(*index).value)
      AssumeLessEqual(Size::Opaque("index"), call.input().shape[call.axis("dim")]);
  }
  Type view = call.tensor("self");
  const int axis = call.axis("dim");
  view.shape.erase(view.shape.begin() + axis);
  view.strides.erase(view.strides.begin() + axis);
  return {view};
}

// Makes the result a view that starts `start` elements along the axis `dim`.
void ShareFrom(const Evaluation& call, absl::Span<Tensor> results, const Size& start) {
  ShareStorage(call, results);
  results[0].offset += (start * call.tensor("self").strides[call.axis("dim")]).constant();
}

Results SliceType(const Invocation& call) {
  const SliceRange range = ResolveSlice(call);
  Type view = call.tensor("self");
  view.shape[range.axis] = range.length;
  view.strides[range.axis] *= range.step;
  return {view};
}

void SliceKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const SliceRange range = ResolveSlice(call);
  ShareFrom(call, results, range.length == 0 ? 0 : range.start);
}

Arg SliceGradient(const Pullback& p) {
  const Shape& shape = p.input().shape;
  return p.grad().Call("slice_backward", Arg::List(shape), p["dim"],
                       p.has("start") ? p["start"] : Arg(0),
                       p.has("end") ? p["end"] : Arg(shape[p.axis("dim")]), p["step"]);
}

// `scatter` takes the values after `self`, and then the view's other arguments.
WriteBack ScatteredBy(const char* scatter) {
  return [scatter](Builder& builder, const Invocation& call, size_t /*result*/, const Arg& values) {
    Args args(call.args().begin(), call.args().end());
    args.insert(args.begin() + 1, values);
    return builder.Emit(scatter, std::move(args));
  };
}

Arg Narrow(Builder& builder, const Invocation& call) {
  const Type& self = call.tensor("self");
  if (self.rank() == 0) Fail("a 0-d tensor cannot be narrowed");
  const int axis = call.axis("dim");
  const Size start = WrapIndex(call.size("start"), self.shape[axis]);
  const Size end = start + call.size("length");
  if (!AssumeLessEqual(0, start) || !AssumeLessEqual(start, end) ||
      !AssumeLessEqual(end, self.shape[axis])) {
    Fail("{} elements from {} do not fit axis {} of {}", call.size("length"), call.size("start"),
         axis, ToString(self));
  }
  return builder.Emit("slice.Tensor", {call["self"], axis, start, end});
}

void AddSelections(OpTable& table) {
  AddView(table, "aten.select.int(Tensor(a) self, Axis dim, SymInt index) -> Tensor(a)")
      .Maps(LayoutKind::kSlice)
      .Typed(SelectType, StrideUse::kPropagated)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        ShareFrom(call, results, ResolveSelect(call));
      })
      .WrittenBack(ScatteredBy("select_scatter"))
      .Derived("self",
               [](const Pullback& p) {
                 return p.grad().Call("select_backward", Arg::List(p.input().shape), p["dim"],
                                      p["index"]);
               })
      .Batched(Family::kView, BatchAlongAxes);
  AddView(table,
          "aten.slice.Tensor(Tensor(a) self, Axis dim=0, SymInt? start=None, SymInt? end=None, "
          "SymInt step=1) -> Tensor(a)")
      .Maps(LayoutKind::kSlice)
      .Typed(SliceType, StrideUse::kPropagated)
      .Evaluated(SliceKernel)
      .WrittenBack(ScatteredBy("slice_scatter"))
      .Derived("self", SliceGradient)
      .NoOpIf(KeepsShape)
      .Batched(Family::kView, BatchAlongAxes);
  AddView(table, "aten.narrow(Tensor(a) self, Axis dim, SymInt start, SymInt length) -> Tensor(a)")
      .NormalizedAs(Narrow);
}

int DiagonalAxis(const Invocation& call, const char* name) {
  if (call.input().rank() < 2 || call.axis("dim1") == call.axis("dim2"))
    Fail("a diagonal needs two different axes");
  return call.axis(name);
}

// How far into each of its two axes a diagonal starts.
std::pair<int64_t, int64_t> DiagonalStart(const Invocation& call) {
  const Size offset = call.integer("offset");
  return {Max(offset * -1, 0).constant(), Max(offset, 0).constant()};
}

Results DiagonalType(const Invocation& call) {
  const int first = DiagonalAxis(call, "dim1"), second = DiagonalAxis(call, "dim2");
  const auto [row, column] = DiagonalStart(call);
  Type view = call.tensor("self");
  view.shape.push_back(Max(Min(view.shape[first] - row, view.shape[second] - column), 0));
  view.strides.push_back(view.strides[first] + view.strides[second]);
  for (const int axis : {std::max(first, second), std::min(first, second)}) {
    view.shape.erase(view.shape.begin() + axis);
    view.strides.erase(view.strides.begin() + axis);
  }
  return {view};
}

void DiagonalKernel(const Evaluation& call, absl::Span<Tensor> results) {
  ShareStorage(call, results);
  const auto [row, column] = DiagonalStart(call);
  const Dims strides = call.data("self").strides;
  if (results[0].shape.back() > 0)
    results[0].offset += row * strides[call.axis("dim1")] + column * strides[call.axis("dim2")];
}

Term WithDiagonal(const Term& matrices, const Invocation& call, const Arg& values) {
  const auto [row, column] = DiagonalStart(call);
  const Term steps = Iota(matrices, DiagonalType(call).front().shape.back());
  const Arg axes = Arg::List({call["dim1"], call["dim2"]}), last = Arg::List({-2, -1});
  Args indices(call.input().rank() - 2);
  indices.insert(indices.end(), {steps + row, steps + column});
  return matrices.Call("movedim.intlist", axes, last)
      .Call("index_put", Arg::List(indices), values)
      .Call("movedim.intlist", last, axes);
}

}  // namespace

void AddViewOps(OpTable& table) {
  AddRearrangement(table, "aten.alias(Tensor(a) self) -> Tensor(a)")
      .Maps(LayoutKind::kReshape)
      .Typed(SelfType, StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .NoOpIf([](const Invocation&) { return true; });
  AddRearrangement(table, "aten.detach(Tensor(a) self) -> Tensor(a)")
      .Typed(SelfType, StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .Differentiable(0)
      .NoOpIf([](const Invocation& call) { return !call.tensor("self").requires_grad; })
      .Batched(Family::kDetach, [](Builder& builder, const Siblings& siblings) {
        return builder.Emit("detach", {siblings.Stacked("self")});
      });
  // It changes what every later use of its operand means to autograd.
  AddView(table, "aten.detach_(Tensor(a!) self) -> Tensor(a!)")
      .Typed(SelfType, StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .Differentiable(0)
      .TrainedAs([](Builder& /*builder*/, const Invocation& call) {
        if (call.tensor("self").requires_grad) GiveUp("it cuts off a gradient in place");
        return call["self"];
      })
      .Barrier();

  AddPermutations(table);
  AddSelections(table);

  AddView(table, "aten.expand(Tensor(a) self, SymInt[] size, *, bool implicit=False) -> Tensor(a)")
      .Spelled("torch.broadcast_to")
      .Spelled(".broadcast_to")
      .Spelled("aten.broadcast_to.default")
      .Typed(ExpandType, StrideUse::kPropagated)
      .Evaluated(ShareStorage)
      .NoOpIf(KeepsShape)
      .Derived("self", PassGradient)
      .WrittenBack(
          [](Builder& builder, const Invocation& call, size_t /*result*/, const Arg& values) {
            if (builder.tensor(values).numel() != call.input().numel())
              GiveUp("it writes to repeated elements");
            return builder.Reshape(values, call.input().shape);
          })
      .Batched(Family::kView, BatchExpand);
  AddView(table, "aten.expand_as(Tensor(a) self, Tensor other) -> Tensor(a)")
      .NormalizedAs([](Builder& builder, const Invocation& call) {
        return builder.Emit("expand", {call["self"], Arg::List(call.tensor("other").shape)});
      });

  AddView(table,
          "aten.diagonal(Tensor(a) self, int offset=0, Axis dim1=0, Axis dim2=1) -> Tensor(a)")
      .Typed(DiagonalType, StrideUse::kPropagated)
      .Evaluated(DiagonalKernel)
      .Derived("self", [](const Pullback& p) { return WithDiagonal(p.Zeros("self"), p, p.grad()); })
      .WrittenBack(
          [](Builder& builder, const Invocation& call, size_t /*result*/, const Arg& values) {
            return WithDiagonal({builder, call["self"]}, call, values);
          });
}

}  // namespace graphopt
