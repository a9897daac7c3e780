// Copies of a tensor in which the slices or elements at given positions are replaced or combined.

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Type SlicesType(const Invocation& call) {
  const Type &self = call.tensor("self"), &index = call.tensor("index");
  const int axis = call.axis("dim");
  if (self.rank() == 0 || index.rank() > 1 || CategoryOf(index.dtype) != Category::kInteger)
    GiveUp("it takes a vector of integers that index an axis");
  if (!call.has("source")) return CopyOf(self);
  const Type& source = call.tensor("source");
  Shape shape = self.shape;
  shape[axis] = index.numel();
  if (source.dtype != self.dtype || source.rank() != self.rank() ||
      !AssumeEqualShapes(source.shape, shape)) {
    GiveUp("{} does not hold slices of {}", ToString(source), ToString(self));
  }
  return call.Fresh(self.dtype, self.shape);
}

// As the scatters take it: with an entry for each element of the slices.
Term ElementIndex(const Term& self, const Invocation& call) {
  const int axis = call.axis("dim");
  const Term index = Term(self.builder(), call["index"]).Cast(DType::kInt64);
  Shape shape = self.type().shape;
  shape[axis] = index.type().numel();
  return Expanded(Along(index, axis, self.type().rank()), shape);
}

Term AddSlices(const Term& self, const Invocation& call) {
  const Term source = Term(self.builder(), call["source"]) * call["alpha"];
  return self.Call("scatter_add", call["dim"], ElementIndex(self, call),
                   source.Cast(self.type().dtype));
}

Term CopySlices(const Term& self, const Invocation& call) {
  return self.Call("scatter.src", call["dim"], ElementIndex(self, call), call["source"]);
}

// Here alone an index may count from the end.
Term FillSlices(const Term& self, const Invocation& call) {
  Args indices(call.axis("dim"));
  indices.push_back(Term(self.builder(), call["index"]).Reshape({call.tensor("index").numel()}));
  return self.Call("index_put", Arg::List(indices),
                   self.Call("new_full", Arg::List({}), call["value"]));
}

Term SlicesOfGradient(const Pullback& p) {
  return p.grad().Call("index_select", p["dim"], p["index"]);
}

Arg GradientOfOtherSlices(const Pullback& p) {
  return p.grad().Call("index_fill.int_Scalar", p["dim"], p["index"], 0);
}

void AddSliceOps(OpTable& table) {
  const auto add = [&](std::string_view name, std::string_view rest, Definition definition) -> Op& {
    Op& op = Define(
        table,
        fmt::format("aten.{}(Tensor self, Axis dim, Tensor index, {}) -> Tensor", name, rest),
        SlicesType, std::move(definition));
    table.AddInPlace(op.Is(Trait::kChecksData));
    return op;
  };
  add("index_add", "Tensor source, *, Scalar alpha=1", AddSlices)
      .Derived("self", PassGradient)
      .Derived("source", [](const Pullback& p) { return SlicesOfGradient(p) * p["alpha"]; });
  add("index_copy", "Tensor source", CopySlices)
      .Derived("self", GradientOfOtherSlices)
      .Derived("source", SlicesOfGradient);
  add("index_fill.int_Scalar", "Scalar value", FillSlices).Derived("self", GradientOfOtherSlices);
}

Type MaskedType(const Invocation& call) {
  const Type &self = call.tensor("self"), &mask = call.tensor("mask");
  if (mask.dtype != DType::kBool || call.tensor("source").dtype != self.dtype)
    GiveUp("it takes a mask of bool, and a source of its operand's dtype");
  return call.Fresh(self.dtype, Broadcast(self.shape, mask.shape));
}

// The set elements count through the source from one, so that the others need none of it.
Term ScatterByMask(const Term& self, const Invocation& call) {
  const Shape shape = MaskedType(call).shape;
  const Term mask = Expanded({self.builder(), call["mask"]}, shape);
  const Term places = mask.Reshape({Product(shape)}).Call("cumsum", 0);
  const Term source = Term(self.builder(), call["source"])
                          .Reshape({call.tensor("source").numel()})
                          .Call("constant_pad_nd", Arg::List({1, 0}));
  return mask.Call("where.self", source.Call("index_select", 0, places).Reshape(shape), self);
}

}  // namespace

void AddScatterOps(OpTable& table) {
  AddSliceOps(table);
  table.AddInPlace(Define(table,
                          "aten.masked_scatter(Tensor self, Tensor mask, Tensor source) -> Tensor",
                          MaskedType, ScatterByMask)
                       .Is(Trait::kChecksData));
}

}  // namespace graphopt
