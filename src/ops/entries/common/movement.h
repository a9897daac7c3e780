// What the ops that move data, and compute nothing, have in common.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ops/op_table.h"

namespace graphopt {

// Adds an op that does no arithmetic, and hands on the elements of its `data` parameters. These
// tolerate rounding unless the op turns them into integers.
Op& AddMovement(OpTable& table, std::string_view schema, std::vector<std::string> data = {"self"});

// Adds an op whose results are views of `self`, with strides that follow from its own.
Op& AddView(OpTable& table, std::string_view schema);

// Adds a view that holds each element of `self` once, so that `undo` also gives its gradient. By
// default the elements keep their order.
Op& AddRearrangement(OpTable& table, std::string_view schema, WriteBack undo = {});

// The kernel of a view that starts where `self` does.
void ShareStorage(const Evaluation& call, absl::Span<Tensor> results);
// The kernel of a copy of `self`.
void CopySelf(const Evaluation& call, absl::Span<Tensor> results);
// The kernel of an op that leaves its results as they are allocated.
void KeepZeros(const Evaluation& call, absl::Span<Tensor> results);

// The type rule of an op that returns None.
Results NoResult(const Invocation& call);

// A no-op test: the op's type rule gives the shape of `self`.
bool KeepsShape(const Invocation& call);

// `view` if it is not `source` itself; otherwise an alias, as eager mode makes a new tensor.
Arg DistinctView(Builder& builder, const Arg& source, const Arg& view);

// The strides of a copy of `source` in the named memory format. No name means `preserve_format`.
Shape StridesInFormat(const Type& source, std::string_view format);

// The type of a dense copy of `source`.
Type CopyOf(const Type& source, std::string_view format = {});

// The type of a copy that keeps gaps too, as do the functional forms of writes through a view.
Type StridedCopyOf(const Type& source);

// Whether an index of this type marks elements, rather than lists their positions.
inline bool IsMask(const Type& index) {
  return index.dtype == DType::kBool || index.dtype == DType::kUInt8;
}

// The `device` argument, or `otherwise`. Undecided if `layout` asks for a sparse tensor.
std::string DenseDevice(const Invocation& call, std::string_view otherwise);

}  // namespace graphopt
