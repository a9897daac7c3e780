#include "ops/entries/common/definitions.h"

#include <algorithm>

namespace graphopt {

Op& Define(OpTable& table, std::string_view schema, Definition definition) {
  return table.Add(schema).TrainedAs(
      [definition = std::move(definition)](Builder& builder, const Invocation& call) -> Arg {
        const Term input(builder, call.args().front());
        const Term result = definition(input, call);
        return result == input ? input.Call("clone") : result;
      });
}

Op& Define(OpTable& table, std::string_view schema, std::function<Type(const Invocation&)> type,
           Definition definition) {
  const auto fitted = [type, definition = std::move(definition)](const Term& input,
                                                                 const Invocation& call) {
    const Type wanted = type(call);
    return WithDenseStrides(definition(input, call).Cast(wanted.dtype), wanted.strides);
  };
  return Define(table, schema, fitted)
      .Typed([type = std::move(type)](const Invocation& call) { return Results{type(call)}; },
             StrideUse::kPropagated);
}

std::vector<Term> Unpack(const Term& tuple) {
  std::vector<Term> terms;
  for (const Arg& item : tuple.items()) terms.emplace_back(tuple.builder(), item);
  return terms;
}

Term WithDenseStrides(const Term& x, const Shape& strides) {
  Type wanted = x.type();
  wanted.strides = strides;
  if (SameStrides(x.type(), wanted)) return x;
  const std::optional<std::vector<int>> order = DenseOrder(wanted);
  if (!order) GiveUp("the order of its result's strides is not known");
  std::vector<int> back(order->size());
  for (int place = 0; place < std::ssize(back); ++place) back[(*order)[place]] = place;
  return Permuted(Permuted(x, *order).Call("clone", Arg::MemoryFormat("contiguous_format")), back);
}

Term Contiguous(const Term& x) {
  return x.type().is_contiguous() ? x : x.Call("clone", Arg::MemoryFormat("contiguous_format"));
}

Term AtLeastFloat32(const Term& x) { return x.Cast(std::max(x.type().dtype, DType::kFloat32)); }

Term Moved(const Term& x, int from, int to) {
  return {x.builder(), x.builder().MoveAxis(x, from, to)};
}

Term Permuted(const Term& x, const std::vector<int>& order) {
  return {x.builder(), x.builder().Permute(x, order)};
}

Term Expanded(const Term& x, const Shape& shape) {
  return {x.builder(), x.builder().Expand(x, shape)};
}

Term Iota(const Term& like, const Size& length, DType dtype) {
  const Named device{Named::Kind::kDevice, like.type().device};
  return Term(like.builder(), 0).Call("arange.start_step", length, 1, dtype, Arg(), device);
}

Term Along(const Term& vector, int axis, int rank) {
  Shape shape(rank - axis, 1);
  shape.front() = vector.type().numel();
  return vector.Reshape(shape);
}

Term ProductOfOthers(const Term& factors, const Term& product, const Term& zeros) {
  const Term is_zero = factors.Call("eq.Scalar", 0);
  return (product / factors.Call("masked_fill.Scalar", is_zero, 1))
      .Where(zeros.Call("eq.Tensor", is_zero));
}

void RequireNoCpuAutocast(const Invocation& call) {
  const Type& input = call.input();
  if (call.mode().autocast && input.device == "cpu" && IsFloat(input.dtype) &&
      input.dtype < DType::kFloat32) {
    GiveUp("autocast may widen its operand");
  }
}

}  // namespace graphopt
