// Ops that read or write the elements at given positions.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// Some elements of `self`, by their row-major positions in it. They form a tensor of `shape`.
struct Picks {
  Dims shape;
  Elements positions;
};

// A tensor of this shape whose elements are their own row-major positions.
Tensor Positions(const Shape& shape) {
  Tensor positions = Tensor::Allocate(Type::Tensor(DType::kInt64, shape));
  std::iota(positions.storage->begin(), positions.storage->end(), 0.0);
  return positions;
}

void CheckIndex(double index, int64_t low, int64_t length) {
  if (index < static_cast<double>(low) || index >= static_cast<double>(length)) {
    Fail("index {} is out of range for an axis of length {}", index, length);
  }
}

void CheckIndexDType(const Type& index) {
  if (index.dtype != DType::kInt64 && index.dtype != DType::kInt32) {
    Fail("an index must be int64 or int32, not {}", Name(index.dtype));
  }
}

void Gather(const Evaluation& call, const Picks& picks, const Tensor& result) {
  const Elements source = call.data("self").Read();
  Elements gathered = picks.positions;
  for (double& element : gathered) element = source[static_cast<size_t>(element)];
  result.Write(gathered);
}

// Stores `self` in `result`, with the picked elements replaced or increased by `values`.
void Scatter(const Evaluation& call, const Picks& picks, const Elements& values, bool accumulate,
             const Tensor& result) {
  Elements elements = call.data("self").Read();
  for (size_t i = 0; i < values.size(); ++i) {
    double& element = elements[static_cast<size_t>(picks.positions[i])];
    element = accumulate ? element + values[i] : values[i];
  }
  result.Write(elements);
}

// Indexing by a list of tensors. Their broadcast shape replaces the axes that they index: in place
// if those are neighbours, and otherwise in front.
class AdvancedIndex {
 public:
  // Adds the integer index of `axis`. Axes come in increasing order.
  void Add(int axis, const Type& index) {
    shape_ = Broadcast(shape_, index.shape);
    axes_.push_back(axis);
  }

  // A view of `self` with the result's shape, which stands still along the indices' axes.
  Type Restride(Type self) const {
    for (const int axis : axes_ | std::views::reverse) {
      self.shape.erase(self.shape.begin() + axis);
      self.strides.erase(self.strides.begin() + axis);
    }
    self.shape.insert(self.shape.begin() + place(), shape_.begin(), shape_.end());
    self.strides.insert(self.strides.begin() + place(), shape_.size(), 0);
    return self;
  }

  // An index, with the trailing axes that make it broadcast against a result of `rank`.
  Type Align(Type index, int rank) const {
    const size_t trailing = rank - place() - shape_.size();
    index.shape.insert(index.shape.end(), trailing, 1);
    index.strides.insert(index.strides.end(), trailing, 1);
    return index;
  }

  const std::vector<int>& axes() const { return axes_; }

 private:
  int place() const {
    const bool are_neighbours = axes_.back() - axes_.front() + 1 == std::ssize(axes_);
    return are_neighbours ? axes_.front() : 0;
  }

  Shape shape_;
  std::vector<int> axes_;
};

// Calls `visit(axis, index)` for each tensor among a call's `indices`.
template <class Visit>
void ForEachIndex(const Invocation& call, const Visit& visit) {
  const Type& self = call.tensor("self");
  const Args& indices = call["indices"].items();
  if (std::ranges::all_of(indices, &Arg::is_none)) GiveUp("no index is a tensor");
  int axis = 0;
  for (const Arg& item : indices) {
    const bool is_mask = !item.is_none() && IsMask(call.scope().tensor(item));
    const int end = axis + (is_mask ? call.scope().tensor(item).rank() : 1);
    if (end > self.rank()) Fail("there are too many indices for {}", ToString(self));
    if (!item.is_none()) {
      if (!is_mask) CheckIndexDType(call.scope().tensor(item));
      visit(axis, item);
    }
    axis = end;
  }
}

Results IndexType(const Invocation& call) {
  AdvancedIndex indexing;
  std::vector<Type> operands;
  ForEachIndex(call, [&](int axis, const Arg& item) {
    operands.push_back(call.scope().tensor(item));
    if (IsMask(operands.back())) GiveUp("the result's shape depends on a mask's values");
    indexing.Add(axis, operands.back());
  });
  Type result = indexing.Restride(call.tensor("self"));
  std::vector<const Type*> voters = {&result};
  for (Type& index : operands) voters.push_back(&(index = indexing.Align(index, result.rank())));
  result.strides = ElementwiseStrides(result.shape, voters);
  return {result};
}

// What an index outside its axis does.
enum class OutOfRange : uint8_t { kRaises, kClamps };

Picks PickByIndices(const Evaluation& call, OutOfRange out_of_range = OutOfRange::kRaises) {
  const Type flat = Type::Tensor(DType::kInt64, call.tensor("self").shape);
  AdvancedIndex indexing;
  std::vector<std::pair<Type, Elements>> indices;
  const auto add = [&](int axis, const Shape& shape, Elements values) {
    indices.emplace_back(Type::Tensor(DType::kInt64, shape), std::move(values));
    indexing.Add(axis, indices.back().first);
  };
  ForEachIndex(call, [&](int axis, const Arg& item) {
    const Type& type = call.scope().tensor(item);
    const Elements values = call.data(item).Read();
    if (!IsMask(type)) return add(axis, type.shape, values);
    if (type.rank() == 0) GiveUp("a mask is 0-d");
    // A mask stands for the coordinates of its set elements.
    const Dims shape = ToDims(type.shape), strides = ToDims(ContiguousStrides(type.shape));
    for (int i = 0; i < type.rank(); ++i) {
      if (type.shape[i] != flat.shape[axis + i]) Fail("{} is the wrong mask", ToString(type));
      Elements coordinates;
      for (int64_t at = 0; at < std::ssize(values); ++at) {
        if (values[at] != 0) coordinates.push_back(static_cast<double>(at / strides[i] % shape[i]));
      }
      add(axis + i, {std::ssize(coordinates)}, coordinates);
    }
  });

  const Type restrided = indexing.Restride(flat);
  Picks picks{ToDims(restrided.shape)};
  if (CountElements(picks.shape) == 0) return picks;
  if (flat.numel() == 0) Fail("an empty tensor is indexed");
  Tensor origins = Positions(flat.shape);
  origins.shape = picks.shape;
  origins.strides = ToDims(restrided.strides);
  picks.positions = origins.Read();
  for (size_t i = 0; i < indices.size(); ++i) {
    const int axis = indexing.axes()[i];
    const int64_t length = flat.shape[axis].constant(), stride = flat.strides[axis].constant();
    const Tensor index = Tensor::Allocate(indexing.Align(indices[i].first, restrided.rank()));
    index.Write(indices[i].second);
    const Elements steps = index.BroadcastTo(picks.shape).Read();
    for (size_t at = 0; at < steps.size(); ++at) {
      if (out_of_range == OutOfRange::kRaises) CheckIndex(steps[at], -length, length);
      const int64_t step = std::clamp(static_cast<int64_t>(steps[at]), -length, length - 1);
      picks.positions[at] += static_cast<double>((step + length) % length * stride);
    }
  }
  return picks;
}

// The operand's elements, one for each pick.
Elements Spread(const Evaluation& call, std::string_view name, const Picks& picks) {
  CheckExpands(call.tensor(name).shape, Shape(picks.shape.begin(), picks.shape.end()));
  return call.data(name).BroadcastTo(picks.shape).Read();
}

Results IndexPutType(const Invocation& call) {
  ForEachIndex(call, [](int, const Arg&) {});
  return {CopyOf(call.tensor("self"))};
}

void IndexPutKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Picks picks = PickByIndices(call);
  Scatter(call, picks, Spread(call, "values", picks), call.flag("accumulate"), results[0]);
}

void MaskedAccumulateKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Picks picks = PickByIndices(call, OutOfRange::kClamps);
  const Elements mask = Spread(call, "mask", picks);
  Elements values = Spread(call, "values", picks);
  for (size_t i = 0; i < values.size(); ++i) values[i] = mask[i] != 0 ? values[i] : 0;
  Scatter(call, picks, values, /*accumulate=*/true, results[0]);
}

Arg OverwrittenGradient(const Pullback& p) {
  if (p.flag("accumulate")) return p.grad();
  return p.grad().Call("index_put", p["indices"], p.grad().Call("new_zeros", Arg::List({})));
}

void AddAdvancedIndexing(OpTable& table) {
  AddMovement(table, "aten.index.Tensor(Tensor self, Tensor?[] indices) -> Tensor")
      .Typed(IndexType, StrideUse::kPropagated)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        Gather(call, PickByIndices(call), results[0]);
      })
      .Derived("self",
               [](const Pullback& p) {
                 return p.Zeros("self").Call("index_put", p["indices"], p.grad(), true);
               })
      .Is(Trait::kChecksData);
  table.AddInPlace(
      AddMovement(table,
                  "aten.index_put(Tensor self, Tensor?[] indices, Tensor values, "
                  "bool accumulate=False) -> Tensor",
                  {"self", "values"})
          .Typed(IndexPutType, StrideUse::kPropagated)
          .Evaluated(IndexPutKernel)
          .Derived("self", OverwrittenGradient)
          .Derived("values",
                   [](const Pullback& p) { return p.grad().Call("index.Tensor", p["indices"]); })
          .Is(Trait::kChecksData));
  // Tracing writes interpolation in these, which skip the check of their indices.
  table.Add("aten._unsafe_index.Tensor(Tensor self, Tensor?[] indices) -> Tensor")
      .TrainedAs(ForwardTo("index.Tensor"));
  table
      .Add(
          "aten._unsafe_index_put(Tensor self, Tensor?[] indices, Tensor values, "
          "bool accumulate=False) -> Tensor")
      .TrainedAs(ForwardTo("index_put"));
  AddMovement(table,
              "aten._unsafe_masked_index_put_accumulate(Tensor self, Tensor mask, "
              "Tensor?[] indices, Tensor values) -> Tensor",
              {"self", "values"})
      .Typed(IndexPutType, StrideUse::kPropagated)
      .Evaluated(MaskedAccumulateKernel);
}

// A 0-d tensor counts as a vector of one element.
Shape AtLeastVector(const Shape& shape) { return shape.empty() ? Shape{1} : shape; }

// For gather and scatter: each element of `index` keeps its coordinates but for that on `dim`.
Picks PickAlongAxis(const Evaluation& call, const Tensor& index) {
  Picks picks{index.shape, index.Read()};
  if (picks.positions.empty()) return picks;
  const int axis = call.axis("dim");
  Tensor origins = Positions(AtLeastVector(call.tensor("self").shape));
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
  Gather(call, PickAlongAxis(call, index), results[0]);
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
    Scatter(call, picks, UnderIndex(call.data(values), picks), accumulate, results[0]);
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

void AddAxisIndexing(OpTable& table) {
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
        Gather(call, PickAlongAxis(call, call.data("index")), results[0]);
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

}  // namespace

void AddIndexingOps(OpTable& table) {
  AddAdvancedIndexing(table);
  AddAxisIndexing(table);
}

}  // namespace graphopt
