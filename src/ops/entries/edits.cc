// Copies of a tensor in which a fixed pattern of elements is replaced or reversed.
#include <algorithm>

#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// Adds the functional form of `view(self, ...).copy_(src)`. The parameters after `src` are those of
// the view.
void AddViewScatter(OpTable& table, std::string_view schema, std::string_view view) {
  const auto view_args = [](const Invocation& call) {
    Args args(call.args().begin(), call.args().end());
    args.erase(args.begin() + 1);
    return args;
  };
  const auto type_rule = [=, &table](const Invocation& call) -> Results {
    const Op& op = table[view];
    const Shape part = op.type_rule({op, view_args(call), call.scope(), call.mode()}).front().shape;
    const Type& src = call.tensor("src");
    bool fits = src.shape.size() == part.size();
    for (int axis = 0; fits && axis < src.rank(); ++axis) {
      fits = AssumeEqual(src.shape[axis], part[axis]);
    }
    if (!fits) Fail("{} cannot replace a part of shape {}", ToString(src), ToString(part));
    return {StridedCopyOf(call.tensor("self"))};
  };
  const auto kernel = [=](const Evaluation& call, absl::Span<Tensor> results) {
    Machine& machine = call.machine();
    Args args = view_args(call);
    const Arg copy = args[0] = machine.Emit("clone", {call["self"]});
    call.data(machine.Emit(view, std::move(args))).Write(call.data("src").Read());
    results[0].Write(call.data(copy).Read());
  };
  AddMovement(table, schema, {"self", "src"})
      .Typed(type_rule, StrideUse::kPropagated)
      .Evaluated(kernel)
      .Derived("self",
               [](const Pullback& p) {
                 Args args(p.args().begin(), p.args().end());
                 args[0] = p.grad();
                 args[1] = p.Zeros("src");
                 return p.builder().Emit(p.op(), std::move(args));
               })
      .Derived("src", [=](const Pullback& p) {
        Args args = view_args(p);
        args[0] = p.grad();
        return p.builder().Emit(view, std::move(args));
      });
}

// Adds the gradient of a view: `grad_output` scattered into zeros by the op `scatter`.
void AddViewBackward(OpTable& table, std::string_view schema, std::string_view scatter) {
  const auto type_rule = [](const Invocation& call) -> Results {
    Shape shape = call.sizes("input_sizes");
    if (std::ranges::any_of(shape, [](const Size& size) { return SurelyLessEqual(size, -1); })) {
      Fail("the shape {} has a negative size", ToString(shape));
    }
    return {call.Fresh(call.input().dtype, std::move(shape))};
  };
  const auto kernel = [scatter](const Evaluation& call, absl::Span<Tensor> results) {
    Args args(call.args().begin(), call.args().end());
    args[0] = call.machine().Emit("zeros", {call["input_sizes"], call.input().dtype});
    args[1] = call["grad_output"];
    results[0].Write(call.data(call.machine().Emit(scatter, std::move(args))).Read());
  };
  AddMovement(table, schema, {"grad_output"})
      .Typed(type_rule, StrideUse::kIgnored)
      .Evaluated(kernel);
}

Results TriangleType(const Invocation& call) {
  const Type& self = call.tensor("self");
  if (self.rank() < 2) Fail("{} is not a matrix", ToString(self));
  return {call.Fresh(self.dtype, self.shape)};
}

// Keeps the diagonal and what lies on its `side`: 1 for above, -1 for below.
Kernel TriangleKernel(int side) {
  return [side](const Evaluation& call, absl::Span<Tensor> results) {
    const Dims& shape = results[0].shape;
    const int64_t rows = shape.end()[-2], columns = shape.back();
    const int64_t diagonal = call.integer("diagonal");
    Elements elements = call.data("self").Read();
    for (int64_t at = 0; at < std::ssize(elements); ++at) {
      const int64_t above = at % columns - at / columns % rows;
      if (side > 0 ? above < diagonal : above > diagonal) elements[at] = 0;
    }
    results[0].Write(elements);
  };
}

// For a linear op that is its own transpose.
Arg SameOpOnGradient(const Pullback& p) {
  return p.builder().Emit(p.op(), {p.grad(), p.args()[1]});
}

Results FlipType(const Invocation& call) {
  call.axes("dims");
  return {CopyOf(call.tensor("self"))};
}

void FlipKernel(const Evaluation& call, absl::Span<Tensor> results) {
  Tensor reversed = call.data("self");
  for (const int axis : reversed.shape.empty() ? std::vector<int>() : call.axes("dims")) {
    reversed.offset += (reversed.shape[axis] - 1) * reversed.strides[axis];
    reversed.strides[axis] *= -1;
  }
  results[0].Write(reversed.Read());
}

}  // namespace

void AddEditOps(OpTable& table) {
  AddViewScatter(table,
                 "aten.slice_scatter(Tensor self, Tensor src, Axis dim=0, SymInt? start=None, "
                 "SymInt? end=None, SymInt step=1) -> Tensor",
                 "slice.Tensor");
  AddViewScatter(table,
                 "aten.select_scatter(Tensor self, Tensor src, Axis dim, SymInt index) -> Tensor",
                 "select.int");
  AddViewBackward(table,
                  "aten.slice_backward(Tensor grad_output, SymInt[] input_sizes, int dim, "
                  "SymInt start, SymInt end, SymInt step) -> Tensor",
                  "slice_scatter");
  AddViewBackward(table,
                  "aten.select_backward(Tensor grad_output, SymInt[] input_sizes, int dim, "
                  "SymInt index) -> Tensor",
                  "select_scatter");
  table.AddInPlace(AddMovement(table, "aten.triu(Tensor self, SymInt diagonal=0) -> Tensor")
                       .Typed(TriangleType, StrideUse::kIgnored)
                       .Evaluated(TriangleKernel(1))
                       .Derived("self", SameOpOnGradient));
  table.AddInPlace(AddMovement(table, "aten.tril(Tensor self, SymInt diagonal=0) -> Tensor")
                       .Typed(TriangleType, StrideUse::kIgnored)
                       .Evaluated(TriangleKernel(-1))
                       .Derived("self", SameOpOnGradient));
  AddMovement(table, "aten.flip(Tensor self, Axis[] dims) -> Tensor")
      .Typed(FlipType, StrideUse::kPropagated)
      .Evaluated(FlipKernel)
      .Derived("self", SameOpOnGradient);
}

}  // namespace graphopt
