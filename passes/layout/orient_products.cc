#include "passes/layout/orient_products.h"

#include <algorithm>

#include "pass/rewriter.h"

namespace graphopt {
namespace {

// With fewer terms in each product, PyTorch takes a plain loop, and the views only cost.
constexpr double kTermsOfColumn = 1024;

// Of a product's arguments. The left factor comes just before it.
std::optional<size_t> RightFactorOf(std::string_view op) {
  if (op == "linear" || op == "matmul" || op == "mm" || op == "bmm") return 1;
  if (op == "addmm" || op == "baddbmm") return 2;
  return std::nullopt;
}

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
  if (!rewriter.context().folds() || weight.rank() < 2 || left.rank() < 2 ||
      !rewriter.facts().steadiness()[graph.producer(ToValue(args[place]))])
    return {};
  const bool is_transposed = OpName(graph, id) == "linear";
  const Size &rows = weight.shape.end()[-2], &columns = weight.shape.back();
  // A vector has one layout, and a larger matrix gains too little for the memory of its copy.
  if (weight.strides.end()[is_transposed ? -2 : -1] == 1 || rows == 1 || columns == 1 ||
      weight.numel() == 0 || std::ranges::count(weight.strides, Size(0)) > 0 ||
      left.numel() == left.shape.back() ||
      (rows * columns).Estimate() * sizeof(float) > rewriter.context().target().cache_bytes / 2)
    return {};
  const auto orient = [&](const Term& factor) {
    return is_transposed ? factor.Transposed() : factor;
  };
  args[place] =
      orient(orient({rewriter, args[place]}).Call("clone", Arg::MemoryFormat("contiguous_format")));
  rewriter.ReplaceNode(id, rewriter.Emit(*graph[id].call->op, std::move(args)));
  return Applied("row-major-weight");
}

Outcome Orient(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  const std::string_view name = OpName(graph, id);
  const std::optional<size_t> place = RightFactorOf(name);
  if (!place || rewriter.context().runtime().fuses || graph[id].has_recorded_types ||
      graph[id].mode.autocast)
    return {};
  const Type& result = graph.type(graph.result(id));
  if (result.dtype != DType::kFloat32 || result.device != "cpu") return {};
  const bool is_column = name.ends_with("bmm") && result.shape.back() == 1;
  return (is_column ? MultiplyByRow : CopyRowMajor)(rewriter, id, *place);
}

}  // namespace

Pass MakeOrientProducts() {
  return {.name = "orient_products",
          .summary = "Lays out the factors of small products as a CPU multiplies them fastest",
          .numerics = Numerics::kReassociating,
          .run = ForEachCall({Orient}),
          .needs_normal_form = true};
}

}  // namespace graphopt
