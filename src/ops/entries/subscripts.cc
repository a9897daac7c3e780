// Python's `x[...]`, in terms of views and of indexing by tensors.
#include <algorithm>

#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

Args IndexItems(const Invocation& call) {
  const Arg& index = call["index"];
  return index.is(Compound::Kind::kTuple) ? index.items() : Args{index};
}

// Whether `item` gathers a copy. A 0-d integer tensor does not: it acts as an int.
bool IsAdvanced(const Scope& scope, const Arg& item) {
  if (item.is_sequence() || item.is<bool>()) return true;
  if (!item.is<Ref>()) return false;
  const Type& type = scope.type(item.get<Ref>());
  return type.is_tensor() && (type.rank() > 0 || IsMask(type));
}

bool IsInt(const Scope& scope, const Arg& item) {
  return item.is<Size>() ||
         (item.is<Ref>() && scope.type(item.get<Ref>()).kind == Type::Kind::kInt);
}

// How many axes of the operand `item` uses up.
int CountAxes(const Scope& scope, const Arg& item) {
  if (item.is_none() || item.is(Named::Kind::kEllipsis)) return 0;
  if (IsInt(scope, item)) return 1;
  if (item.is(Compound::Kind::kSlice)) {
    for (const Arg& bound : item.items()) {
      if (!bound.is_none() && !IsInt(scope, bound)) GiveUp("a slice's bound is not an int");
    }
    return 1;
  }
  if (item.is_sequence()) {
    const auto is_int = [](const Arg& entry) { return entry.is<Size>(); };
    if (item.items().empty() || !std::ranges::all_of(item.items(), is_int)) {
      GiveUp("an index list holds other things than ints");
    }
    return 1;
  }
  const Type& index = scope.tensor(item);
  if (index.rank() == 0) GiveUp("a 0-d index is known only at run time");
  return IsMask(index) ? index.rank() : 1;
}

// A subscript once its ints, slices and Nones have been applied.
struct Subscript {
  Arg view;
  Args indices;  // As `index.Tensor` takes them. Empty if the view is all there is to it.
};

Subscript ApplyBasicIndices(Builder& builder, const Invocation& call) {
  const Args items = IndexItems(call);
  int skipped = call.tensor("self").rank();  // What `...` stands for.
  for (const Arg& item : items) skipped -= CountAxes(builder, item);
  if (skipped < 0) Fail("there are too many indices for {}", ToString(call.tensor("self")));
  const auto is_ellipsis = [](const Arg& item) { return item.is(Named::Kind::kEllipsis); };
  if (std::ranges::count_if(items, is_ellipsis) > 1) GiveUp("there is more than one ellipsis");

  Subscript subscript{call["self"]};
  auto& [view, indices] = subscript;
  int axis = 0;
  int covered = 0;  // The axes that `indices` accounts for.
  for (const Arg& item : items) {
    if (item.is_none()) {
      view = builder.Emit("unsqueeze", {view, axis++});
    } else if (is_ellipsis(item)) {
      axis += skipped;
    } else if (IsInt(builder, item)) {
      view = builder.Emit("select.int", {view, axis, item});
    } else if (item.is(Compound::Kind::kSlice)) {
      const Args& bounds = item.items();
      if (!std::ranges::all_of(bounds, &Arg::is_none)) {
        view = builder.Emit("slice.Tensor", {view, axis, bounds[0].is_none() ? 0 : bounds[0],
                                             bounds[1], bounds[2].is_none() ? 1 : bounds[2]});
      }
      ++axis;
    } else {
      indices.resize(indices.size() + axis - covered);
      indices.push_back(item.is_sequence() ? builder.Emit("torch.tensor", {item}) : item);
      covered = axis += CountAxes(builder, item);
    }
  }
  return subscript;
}

Arg GetItem(Builder& builder, const Invocation& call) {
  const auto [view, indices] = ApplyBasicIndices(builder, call);
  if (indices.empty()) return DistinctView(builder, call["self"], view);
  return builder.Emit("index.Tensor", {view, Arg::List(indices)});
}

Arg SetItem(Builder& builder, const Invocation& call) {
  const auto [view, indices] = ApplyBasicIndices(builder, call);
  Arg value = call["value"];
  if (call.is_tensor("value")) {
    // Leading axes of length one need no counterpart in the target.
    const Shape& shape = call.tensor("value").shape;
    const int rank = indices.empty() ? builder.tensor(view).rank() : 0;
    std::vector<int> spare;
    for (int axis = 0; axis < std::ssize(shape) - rank && shape[axis] == 1; ++axis) {
      spare.push_back(axis);
    }
    if (!spare.empty()) value = builder.Emit("squeeze.dims", {value, Arg::List(spare)});
  } else if (!indices.empty()) {
    const Type& self = call.tensor("self");
    value = builder.Emit("scalar_tensor", {value, self.dtype, /*layout=*/Arg(),
                                           Named{Named::Kind::kDevice, self.device}});
  }
  if (indices.empty()) {
    builder.Emit(call.is_tensor("value") ? "copy_" : "fill_.Scalar", {view, value});
  } else {
    builder.Emit("index_put_", {view, Arg::List(indices), value});
  }
  return {};
}

}  // namespace

void AddSubscriptOps(OpTable& table) {
  AddMovement(table, "operator.getitem(Tensor(a) self, Any index) -> Tensor(a)")
      .Spelled(".__getitem__")
      .Strides(StrideUse::kViewOrCopy)
      .NormalizedAs(GetItem)
      .Is(Trait::kChecksData)
      .WithEffects([](const Invocation& call, Effects& effects) {
        for (const Arg& item : IndexItems(call)) {
          if (IsAdvanced(call.scope(), item)) effects.aliases.clear();
        }
      });
  AddMovement(table, "operator.setitem(Tensor(a!) self, Any index, TensorLike value) -> ()", {})
      .Spelled(".__setitem__")
      .Typed(NoResult, StrideUse::kIgnored)
      .NormalizedAs(SetItem)
      .Is(Trait::kChecksData)
      .WithEffects([](const Invocation&, Effects& effects) { effects.aliases.clear(); });
}

}  // namespace graphopt
