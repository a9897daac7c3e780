// Tensors that follow from a few numbers, or that mark or count the values of another.
#include <algorithm>
#include <cmath>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

constexpr std::string_view kOptions =
    "Layout? layout=None, Device? device=None, bool? pin_memory=None) -> Tensor";

Term Range(const Term& any, const Invocation& call, const Size& length,
           DType dtype = DType::kInt64) {
  if (!AssumeLessEqual(0, length)) Fail("the size {} is negative", length);
  const Named device{Named::Kind::kDevice, DenseDevice(call, "cpu")};
  return Term(any.builder(), 0).Call("arange.start_step", length, 1, dtype, Arg(), device);
}

// How many elements of a matrix lie on a diagonal or below it.
Size CountLower(int64_t rows, int64_t columns, int64_t diagonal) {
  // In an endless first quadrant, those whose column and reversed row add up to less than `side`.
  const auto corner = [](const Size& side) {
    return FloorDiv(Max(side, 0) * (Max(side, 0) + 1), 2);
  };
  const Size side = Size(rows) + std::clamp(diagonal, -rows, columns);
  return corner(side) - corner(side - rows) - corner(side - columns);
}

Term TriangleIndices(const Term& any, const Invocation& call) {
  const int64_t rows = call.integer("row"), columns = call.integer("col");
  if (rows < 0 || columns < 0) Fail("a size is negative");
  const int64_t offset = std::clamp(call.integer("offset"), -rows - 1, columns + 1);
  const bool is_lower = call.op().name == "tril_indices";
  const Size all = Size(rows) * columns;
  const Size count =
      is_lower ? CountLower(rows, columns, offset) : all - CountLower(rows, columns, offset - 1);
  const Term places = Range(any, call, all);
  const auto row = [&](const Term& x) {
    return x.Call("div.Tensor_mode", std::max<int64_t>(columns, 1), "floor");
  };
  const auto column = [&](const Term& x) { return x - row(x) * columns; };
  const Term is_left_out =
      (column(places) - row(places)).Call(is_lower ? "gt.Scalar" : "lt.Scalar", offset);
  const Term kept = Unpack(places.Call("masked_fill.Scalar", is_left_out, all).Call("sort"))
                        .front()
                        .Call("slice.Tensor", 0, 0, count);
  return ListOf({row(kept), column(kept)}).Call("stack").Cast(call.dtype("dtype", DType::kInt64));
}

Term Identity(const Term& any, const Invocation& call) {
  return Along(Range(any, call, call.size("n")), 0, 2)
      .Call("eq.Tensor", Range(any, call, call.size(call.has("m") ? "m" : "n")))
      .Cast(call.dtype("dtype", DType::kFloat32));
}

Term EvenSteps(const Term& any, const Invocation& call) {
  const DType dtype = call.dtype("dtype", DType::kFloat32);
  if (!IsFloat(dtype)) GiveUp("its steps would be truncated");
  const double start = call.number("start"), span = call.number("end") - start;
  const Size steps = call.size("steps");
  const Term places = Range(any, call, steps, std::max(dtype, DType::kFloat32));
  return (places / Max(steps - 1, 1) * span + start).Cast(dtype);
}

Results PermutationType(const Invocation& call) {
  if (!AssumeLessEqual(0, call.size("n"))) Fail("the size {} is negative", call.size("n"));
  return {
      Type::Tensor(call.dtype("dtype", DType::kInt64), {call.size("n")}, DenseDevice(call, "cpu"))};
}

void Permute(const Evaluation& call, absl::Span<Tensor> results) {
  const Elements draws = call.machine().DrawUniform(results[0].shape[0]);
  std::vector<int> order = AxisRange(0, static_cast<int>(draws.size()));
  std::ranges::stable_sort(order, {}, [&](int at) { return draws[at]; });
  results[0].Write({order.begin(), order.end()});
}

Term OneHot(const Term& classes, const Invocation& call) {
  if (classes.type().dtype != DType::kInt64) Fail("the classes must be int64");
  if (!SurelyLessEqual(1, call.size("num_classes")))
    GiveUp("the data say how many classes there are");
  Shape shape = classes.type().shape;
  shape.push_back(call.size("num_classes"));
  return classes.Call("new_zeros", Arg::List(shape))
      .Call("scatter.value", -1, classes.Call("unsqueeze", -1), 1);
}

Type HistogramType(const Invocation& call) {
  if (call.integer("bins") <= 0) Fail("it needs at least one bin");
  return call.Fresh(call.input().dtype, {call.size("bins")});
}

// A range that is empty is taken from the data, and widened if they are all equal.
Term Histogram(const Term& self, const Invocation& call) {
  const Term x = (IsFloat(self.type().dtype) ? self : AtLeastFloat32(self))
                     .Call("detach")
                     .Reshape({self.type().numel()});
  Term low = x.Call("new_full", Arg::List({}), call["min"]);
  Term high = x.Call("new_full", Arg::List({}), call["max"]);
  if (call.number("min") == call.number("max") && x.type().numel() != 0) {
    low = x.Call("amin");
    high = x.Call("amax");
    const Term margin = low.Call("eq.Tensor", high).Cast(x.type().dtype);
    low = low - margin;
    high = high + margin;
  }
  const Size bins = call.size("bins");
  const Term counts = x.Call("ge.Tensor", low).Call("logical_and", x.Call("le.Tensor", high));
  const Term bin = ((x - low) * bins / (high - low)).Where(counts).Cast(DType::kInt64);
  return bin.Call("new_zeros", Arg::List({bins}))
      .Call("scatter_add", 0, bin.Call("clamp", 0, bins - 1), counts.Cast(DType::kInt64));
}

}  // namespace

void AddPatternOps(OpTable& table) {
  const auto schema = [](std::string_view start, std::string_view dtype) {
    return fmt::format("aten.{}, *, ScalarType? dtype={}, {}", start, dtype, kOptions);
  };
  Define(table, schema("tril_indices(int row, int col, int offset=0", "int64"), TriangleIndices);
  Define(table, schema("triu_indices(int row, int col, int offset=0", "int64"), TriangleIndices);
  Define(table, schema("eye(SymInt n", "None"), Identity);
  Define(table, schema("eye.m(SymInt n, SymInt m", "None"), Identity);
  Define(table, schema("linspace(Scalar start, Scalar end, int steps", "None"), EvenSteps);
  table.Add(schema("randperm(SymInt n", "int64"))
      .Typed(PermutationType, StrideUse::kIgnored)
      .Evaluated(Permute)
      .Random();

  Define(table, "aten.one_hot(Tensor self, int num_classes=-1) -> Tensor", OneHot)
      .Spelled("torch.nn.functional.one_hot")
      .Strides(StrideUse::kIgnored)
      .Is(Trait::kChecksData);
  // It raises if the range that it takes from the data is not finite.
  Define(table, "aten.histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0) -> Tensor",
         HistogramType, Histogram)
      .Strides(StrideUse::kIgnored)
      .Is(Trait::kChecksData);
}

}  // namespace graphopt
