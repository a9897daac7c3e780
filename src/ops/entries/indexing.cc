// Indexing by a list of tensors, as in `x[rows, columns]`.
#include <algorithm>
#include <ranges>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/elementwise.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/picks.h"
#include "ops/entries/entries.h"
#include "ops/entries/gather.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

// The indices' broadcast shape replaces the axes that they index: in place if those are
// neighbours, and otherwise in front.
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
  Tensor origins = RowMajorPositions(flat.shape);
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
  ScatterPicks(call, picks, Spread(call, "values", picks), call.flag("accumulate"), results[0]);
}

void MaskedAccumulateKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Picks picks = PickByIndices(call, OutOfRange::kClamps);
  const Elements mask = Spread(call, "mask", picks);
  Elements values = Spread(call, "values", picks);
  for (size_t i = 0; i < values.size(); ++i) values[i] = mask[i] != 0 ? values[i] : 0;
  ScatterPicks(call, picks, values, /*accumulate=*/true, results[0]);
}

Arg OverwrittenGradient(const Pullback& p) {
  if (p.flag("accumulate")) return p.grad();
  return p.grad().Call("index_put", p["indices"], p.grad().Call("new_zeros", Arg::List({})));
}

}  // namespace

void AddIndexingOps(OpTable& table) {
  AddMovement(table, "aten.index.Tensor(Tensor self, Tensor?[] indices) -> Tensor")
      .Typed(IndexType, StrideUse::kPropagated)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        GatherPicks(call, PickByIndices(call), results[0]);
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
  AddGatherOps(table);
}

}  // namespace graphopt
