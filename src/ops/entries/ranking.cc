// Ops that order elements, and differences between neighbours.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops/entries/common/lanes.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Results WithIndices(const Type& values) {
  Results results(2, values);
  results[1].dtype = DType::kInt64;
  return results;
}

Results SortType(const Invocation& call) {
  call.axis("dim");
  Type values = call.Fresh(call.input().dtype, call.input().shape);
  values.strides = PreservedStrides(call.input());
  return WithIndices(values);
}

Results TopType(const Invocation& call) {
  Shape shape = call.input().shape;
  const int axis = call.axis("dim");
  const Size k = call.size("k"), length = shape.empty() ? 1 : shape[axis];
  if (!AssumeLessEqual(0, k) || !AssumeLessEqual(k, length)) {
    Fail("it cannot take {} of {} elements", k, length);
  }
  if (!shape.empty()) shape[axis] = k;
  return WithIndices(call.Fresh(call.input().dtype, std::move(shape)));
}

// NaN counts as the largest value. Where PyTorch leaves the order of ties open, it is stable here.
void Rank(const Evaluation& call, absl::Span<Tensor> results) {
  const bool descends = call.flag("descending") || call.flag("largest");
  const std::vector<int> axes = WorkingAxes(call);
  Lanes values, indices;
  for (const Elements& lane : ReadLanes(call.data("self"), axes)) {
    std::vector<int> order = AxisRange(0, static_cast<int>(lane.size()));
    std::ranges::stable_sort(order, [&](int i, int j) {
      const double a = lane[descends ? j : i], b = lane[descends ? i : j];
      return !std::isnan(a) && !(a >= b);
    });
    if (!axes.empty()) order.resize(results[0].shape[axes.front()]);
    indices.emplace_back(order.begin(), order.end());
    values.emplace_back();
    for (const int at : order) values.back().push_back(lane[at]);
  }
  WriteLanes(results[0], axes, values);
  WriteLanes(results[1], axes, indices);
}

Arg RankedGradient(const Pullback& p) {
  return p.Zeros("self").Call("scatter.src", p["dim"], p.result(1), p.grad());
}

Arg LowerDiff(Builder& builder, const Invocation& call) {
  const int axis = call.axis("dim");
  if (call.integer("n") != 1) GiveUp("only first differences are broken up");
  Args parts;
  for (const char* name : {"prepend", "self", "append"}) {
    if (call.has(name)) parts.push_back(call[name]);
  }
  const Arg x = parts.size() == 1 ? parts.front() : builder.Emit("cat", {Arg::List(parts), axis});
  return builder.Emit(
      builder.tensor(x).dtype == DType::kBool ? "logical_xor" : "sub.Tensor",
      {builder.Emit("slice.Tensor", {x, axis, 1}), builder.Emit("slice.Tensor", {x, axis, 0, -1})});
}

}  // namespace

void AddRankingOps(OpTable& table) {
  const Op& sort =
      table.Add("aten.sort(Tensor self, Axis dim=-1, bool descending=False) -> (Tensor, Tensor)")
          .Typed(SortType, StrideUse::kPropagated)
          .Evaluated(Rank)
          .Derived("self", RankedGradient);
  AddLike(table, sort,
          "aten.sort.stable(Tensor self, *, bool? stable, Axis dim=-1, bool descending=False) -> "
          "(Tensor, Tensor)");
  table
      .Add(
          "aten.topk(Tensor self, SymInt k, Axis dim=-1, bool largest=True, bool sorted=True) -> "
          "(Tensor, Tensor)")
      .Typed(TopType, StrideUse::kIgnored)
      .Evaluated(Rank)
      .Derived("self", RankedGradient);
  table
      .Add(
          "aten.diff(Tensor self, int n=1, Axis dim=-1, Tensor? prepend=None, "
          "Tensor? append=None) -> Tensor")
      .LoweredAs(LowerDiff)
      .Strides(StrideUse::kPropagated);
}

}  // namespace graphopt
