// Hands a CPU's matrix library its operands the way that it reads them fastest.
//
//   before:  y = linear(x, w)          after:  t = clone(permute(w, [1, 0]))
//                                              y = linear(x, permute(t, [1, 0]))
//
//   before:  y = bmm(x, column)        after:  y = bmm(row, permute(x, [0, 2, 1])), reshaped
//
// Legal:    always. The first needs a frozen weight, whose copy the host makes once
//           (`assume_folding`).
// Pays:     in float32 on stock kernels. Small matmuls run 1.3 to 3 times as fast with a row-major
//           right operand, and 2 to 4 times with a row for a column. The backward would lose that.
// Numerics: reassociating.
#include <algorithm>

#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

// With fewer terms in each matmul, PyTorch takes a plain loop, and the views only cost.
constexpr double kTermsOfColumn = 1024;

Outcome MultiplyByRow(Rewriter& rewriter, NodeId id, size_t place) {
  const Graph& graph = rewriter.graph();
  Args args = rewriter.ArgumentsOf(id);
  const Term left(rewriter, args[place - 1]), right(rewriter, args[place]);
  const Shape& shape = left.type().shape;
  const Type& result = graph.type(graph.result(id));
  const bool adds_column = place == 2 && rewriter.tensor(args[0]).rank() > 1 &&
                           rewriter.tensor(args[0]).shape.end()[-2] != 1;
  if (shape[1] == 1 || shape[2] == 1 || left.type().strides[2] != 1 || result.requires_grad ||
      adds_column || (shape[1] * shape[2]).Estimate() < kTermsOfColumn)
    return {};
  args[place - 1] = right.Reshape({shape[0], 1, shape[2]});
  args[place] = left.Transposed();
  rewriter.ExpandNode(id, [&](Builder& builder, const Invocation&) {
    return builder.Reshape(builder.Emit(*graph[id].call->op, args), result.shape);
  });
  return Applied("row-for-column");
}

Outcome CopyRowMajor(Rewriter& rewriter, NodeId id, size_t place) {
  const Graph& graph = rewriter.graph();
  Args args = rewriter.ArgumentsOf(id);
  const Type &left = rewriter.tensor(args[place - 1]), &weight = rewriter.tensor(args[place]);
  if (weight.rank() < 2 || left.rank() < 2 ||
      !rewriter.context().backend().Folds(rewriter.facts(), graph.producer(ToValue(args[place]))))
    return {};
  const bool is_transposed = MatmulFormOf(graph, id)->transposes_right;
  const Size &rows = weight.shape.end()[-2], &columns = weight.shape.back();
  // A vector has one layout, and a larger matrix gains too little for the memory of its copy.
  if (weight.strides.end()[is_transposed ? -2 : -1] == 1 || rows == 1 || columns == 1 ||
      weight.numel() == 0 || std::ranges::count(weight.strides, Size(0)) > 0 ||
      left.numel() == left.shape.back() ||
      (rows * columns).Estimate() * sizeof(float) > rewriter.context().target().cache_bytes / 2)
    return {};
  const auto orient = [&](const Term& operand) {
    return is_transposed ? operand.Transposed() : operand;
  };
  args[place] =
      orient(orient({rewriter, args[place]}).Call("clone", Arg::MemoryFormat("contiguous_format")));
  rewriter.ReplaceNode(id, rewriter.Emit(*graph[id].call->op, std::move(args)));
  return Applied("row-major-weight");
}

Outcome Orient(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const MatmulForm* form = MatmulFormOf(graph, id);
  if (form == nullptr || rewriter.context().backend().behaviour.picks_layouts ||
      graph[id].has_recorded_types || graph[id].mode.autocast)
    return {};
  const Type& result = graph.type(graph.result(id));
  if (result.dtype != DType::kFloat32 || result.device != "cpu") return {};
  const bool is_column = form->rank == 3 && result.shape.back() == 1;
  const size_t place =
      graph[id].call->op->schema.Find(form->right);  // The left one is just before.
  return (is_column ? MultiplyByRow : CopyRowMajor)(rewriter, id, place);
}

}  // namespace

Pass MakeOrientProducts() {
  return {.name = "orient_products",
          .summary = "Lays out the operands of small matmuls as a CPU multiplies them fastest",
          .numerics = Numerics::kReassociating,
          .run = ForEachCall({Orient}),
          .needs_normal_form = true};
}

}  // namespace graphopt
