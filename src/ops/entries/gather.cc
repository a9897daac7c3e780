#include "ops/entries/gather.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/picks.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// A 0-d tensor counts as a vector of one element.
Shape AtLeastVector(const Shape& shape) { return shape.empty() ? Shape{1} : shape; }

// For gather and scatter: each element of `index` keeps its coordinates but for that on `dim`.
Picks PickAlongAxis(const Evaluation& call, const Tensor& index) {
  Picks picks{index.shape, index.Read()};
  if (picks.positions.empty()) return picks;
  const int axis = call.axis("dim");
  Tensor origins = RowMajorPositions(AtLeastVector(call.tensor("self").shape));
  const int64_t length = origins.shape[axis];
  for (const double step : picks.positions) CheckIndex(step, 0, length);
  const auto stride = static_cast<double>(std::exchange(origins.strides[axis], 0));
  origins.shape = index.shape.empty() ? Dims{1} : index.shape;
  const Elements starts = origins.Read();
  for (size_t i = 0; i < starts.size(); ++i) {
    picks.positions[i] = starts[i] + picks.positions[i] * stride;
  }
  return picks;
}

// Checks that `index` is no longer than the named operand on any axis but `free_axis`.
void CheckIndexFits(const Invocation& call, std::string_view name, int free_axis) {
  const Type& index = call.tensor("index");
  if (index.numel() == 0) return;
  CheckIndexDType(index);
  const Shape inner = AtLeastVector(index.shape), outer = AtLeastVector(call.tensor(name).shape);
  bool fits = inner.size() == outer.size();
  for (int axis = 0; fits && axis < std::ssize(inner); ++axis) {
    fits = axis == free_axis || AssumeLessEqual(inner[axis], outer[axis]);
  }
  if (!fits) Fail("the index {} does not fit {}", ToString(index), ToString(call.tensor(name)));
}

Results GatherType(const Invocation& call) {
  CheckIndexFits(call, "self", call.axis("dim"));
  return {call.Fresh(call.tensor("self").dtype, call.tensor("index").shape)};
}

Results IndexSelectType(const Invocation& call) {
  const Type& index = call.tensor("index");
  CheckIndexDType(index);
  if (index.rank() > 1) Fail("the index must be a vector, not {}", ToString(index));
  const int axis = call.axis("dim");
  Shape shape = call.tensor("self").shape;
  if (!shape.empty()) shape[axis] = index.numel();
  return {call.Fresh(call.tensor("self").dtype, std::move(shape))};
}

void IndexSelectKernel(const Evaluation& call, absl::Span<Tensor> results) {
  Tensor index = call.data("index");
  const int64_t stride = index.strides.empty() ? 0 : index.strides[0];
  index.shape = results[0].shape;
  index.strides.assign(index.shape.size(), 0);
  if (!index.shape.empty()) index.strides[call.axis("dim")] = stride;
  GatherPicks(call, PickAlongAxis(call, index), results[0]);
}

Arg IndexSelectGradient(const Pullback& p) {
  if (p.tensor("self").rank() == 0) return p.grad();
  Args indices(p.axis("dim"));
  indices.push_back(p["index"].Reshape({p.tensor("index").numel()}));
  return p.Zeros("self").Call("index_put", Arg::List(indices), p.grad(), true);
}

Results ScatterType(const Invocation& call) {
  CheckIndexFits(call, "self", call.axis("dim"));
  if (call.has("src")) CheckIndexFits(call, "src", -1);
  return {call.Fresh(call.tensor("self").dtype, call.tensor("self").shape)};
}

// Of a scatter's values, only the part under the index is used.
Elements UnderIndex(Tensor values, const Picks& picks) {
  values.shape = picks.shape;
  values.strides.resize(picks.shape.size());
  return values.Read();
}

Kernel ScatterKernel(const char* values, bool accumulate) {
  return [=](const Evaluation& call, absl::Span<Tensor> results) {
    const Picks picks = PickAlongAxis(call, call.data("index"));
    ScatterPicks(call, picks, UnderIndex(call.data(values), picks), accumulate, results[0]);
  };
}

Results ScatterReduceType(const Invocation& call) {
  constexpr auto kNames = std::to_array<std::string_view>({"sum", "mean", "prod", "amax", "amin"});
  if (std::ranges::count(kNames, call.text("reduce")) == 0)
    GiveUp("the reduction '{}' is not known", call.text("reduce"));
  if (call.tensor("src").dtype != call.tensor("self").dtype) Fail("its operands' dtypes differ");
  return ScatterType(call);
}

void ScatterReduceKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Picks picks = PickAlongAxis(call, call.data("index"));
  const Elements values = UnderIndex(call.data("src"), picks);
  const std::string_view reduce = call.text("reduce");
  const auto combine = [&](double a, double b) {
    if (reduce == "amax" || reduce == "amin")
      return reduce == "amax" ? Larger(a, b) : Smaller(a, b);
    return reduce == "prod" ? a * b : a + b;
  };
  Elements elements = call.data("self").Read();
  Elements counts(elements.size(), call.flag("include_self") ? 1 : 0);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto at = static_cast<size_t>(picks.positions[i]);
    elements[at] = counts[at]++ == 0 ? values[i] : combine(elements[at], values[i]);
  }
  for (size_t at = 0; reduce == "mean" && at < elements.size(); ++at) {
    elements[at] /= std::max(counts[at], 1.0);
    if (!IsFloat(results[0].dtype)) elements[at] = std::floor(elements[at]);
  }
  results[0].Write(elements);
}

Arg ScatterReduceGradients(const Pullback& p) {
  if (p.tensor("src").shape != p.tensor("index").shape) GiveUp("it reads only a part of 'src'");
  const auto picked = [&](const Term& x) { return x.Call("gather", p["dim"], p["index"]); };
  const auto unless_left_out = [&](const Term& x, int otherwise) {
    return p.flag("include_self") ? x : x.Call("scatter.value", p["dim"], p["index"], otherwise);
  };
  const auto count = [&](const Term& in_self, const Term& in_source) {
    return in_self.Cast(DType::kInt64)
        .Call("scatter_add", p["dim"], p["index"], in_source.Cast(DType::kInt64));
  };
  const std::string_view reduce = p.text("reduce");
  const Term self = p["self"], source = p["src"];
  Term of_self = p.grad(), of_source = picked(of_self);
  if (reduce == "mean") {
    of_self = of_self / count(unless_left_out(self.Call("ones_like"), 0), source.Call("ones_like"));
    of_source = picked(of_self);
  } else if (reduce == "prod") {
    const Term first = unless_left_out(self, 1);
    const Term in_self = first.Call("eq.Scalar", 0), in_source = source.Call("eq.Scalar", 0);
    const Term zeros = count(in_self, in_source);
    const Term product = first.Call("masked_fill.Scalar", in_self, 1)
                             .Call("scatter_reduce.two", p["dim"], p["index"],
                                   source.Call("masked_fill.Scalar", in_source, 1), "prod");
    of_self = of_self * ProductOfOthers(first, product, zeros);
    of_source = of_source * ProductOfOthers(source, picked(product), picked(zeros));
  } else if (reduce != "sum") {  // As in PyTorch, even a `self` that is left out counts as a tie.
    const Term self_wins = self.Call("eq.Tensor", p.result());
    const Term source_wins = source.Call("eq.Tensor", picked(p.result()));
    const Term share = of_self / count(self_wins, source_wins);
    of_self = share * self_wins;
    of_source = picked(share) * source_wins;
  }
  return Arg::List({unless_left_out(of_self, 0), of_source});
}

}  // namespace

void AddGatherOps(OpTable& table) {
  AddMovement(table, "aten.index_select(Tensor self, Axis dim, Tensor index) -> Tensor")
      .Typed(IndexSelectType, StrideUse::kIgnored)
      .Evaluated(IndexSelectKernel)
      .Derived("self", IndexSelectGradient)
      .Is(Trait::kGathers)
      .Is(Trait::kChecksData);
  AddMovement(table,
              "aten.gather(Tensor self, Axis dim, Tensor index, *, bool sparse_grad=False) "
              "-> Tensor")
      .Typed(GatherType, StrideUse::kIgnored)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        GatherPicks(call, PickAlongAxis(call, call.data("index")), results[0]);
      })
      .Derived("self",
               [](const Pullback& p) {
                 return p.Zeros("self").Call("scatter_add", p["dim"], p["index"], p.grad());
               })
      .Is(Trait::kChecksData);
  const auto add_scatter = [&](std::string_view name, std::string_view type, const char* values,
                               bool accumulate) {
    const std::string schema = fmt::format(
        "aten.{}(Tensor self, Axis dim, Tensor index, {} {}) -> Tensor", name, type, values);
    table.AddInPlace(
        AddMovement(table, schema, {"self", values})
            .Typed(ScatterType, StrideUse::kIgnored)
            .Evaluated(ScatterKernel(values, accumulate))
            .Derived("self",
                     [accumulate](const Pullback& p) {
                       return accumulate ? p.grad()
                                         : p.grad().Call("scatter.value", p["dim"], p["index"], 0);
                     })
            .Derived(
                "src",
                [](const Pullback& p) { return p.grad().Call("gather", p["dim"], p["index"]); })
            .Is(Trait::kChecksData));
  };
  add_scatter("scatter.src", "Tensor", "src", false);
  add_scatter("scatter.value", "Scalar", "value", false);
  add_scatter("scatter_add", "Tensor", "src", true);
  table.AddInPlace(table
                       .Add("aten.scatter_reduce.two(Tensor self, Axis dim, Tensor index, Tensor "
                            "src, str reduce, "
                            "*, bool include_self=True) -> Tensor")
                       .Typed(ScatterReduceType, StrideUse::kIgnored)
                       .Evaluated(ScatterReduceKernel)
                       .Derived("self src", ScatterReduceGradients)
                       .Is(Trait::kChecksData));
}

}  // namespace graphopt
