// Ops that are defined by other ops, and yet stay whole wherever PyTorch runs the graph.
//
// A definition serves as the op's kernel, and as its type rule and its derivative unless the entry
// has its own. It ends in Core ATen, and its result never aliases an operand.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "ops/op_table.h"

namespace graphopt {

// The result, from the first operand and the rest of the call.
using Definition = std::function<Term(const Term& input, const Invocation& call)>;

Op& Define(OpTable& table, std::string_view schema, Definition definition);
// The result is brought to the dtype and the strides of `type`, which checks the call first.
Op& Define(OpTable& table, std::string_view schema, std::function<Type(const Invocation&)> type,
           Definition definition);

// The results of a call that returns a tuple.
std::vector<Term> Unpack(const Term& tuple);
// For a list argument.
template <class Terms = std::initializer_list<Term>>
Term ListOf(const Terms& terms) {
  return {terms.begin()->builder(), Arg::List(terms)};
}

// Each of these emits nothing if `x` is already as asked.
Term WithDenseStrides(const Term& x, const Shape& strides);
Term Contiguous(const Term& x);
Term AtLeastFloat32(const Term& x);
Term Moved(const Term& x, int from, int to);
Term Permuted(const Term& x, const std::vector<int>& order);
Term Expanded(const Term& x, const Shape& shape);

// 0, 1, ..., on the device of `like`.
Term Iota(const Term& like, const Size& length, DType dtype = DType::kInt64);
// A vector, so that it broadcasts along `axis` of a tensor of `rank`.
Term Along(const Term& vector, int axis, int rank);

// For each factor of a product, the product of the others. It takes that of the factors that are
// not zero, and the number of those that are.
Term ProductOfOthers(const Term& factors, const Term& product, const Term& zeros);

// For the ops whose 16-bit operands autocast widens on a CPU alone.
void RequireNoCpuAutocast(const Invocation& call);

}  // namespace graphopt
