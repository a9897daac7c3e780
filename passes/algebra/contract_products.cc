// Turns a multiply that broadcasts, and the sum that follows it, into a matmul.
//
//   before:  terms = mul(gates[b, t, e, 1], experts[b, 1, e, d])
//            y = sum(terms, 2)
//   after:   y = bmm(gates, experts)
//
// Legal:    both operands are float32 or float64, span the summed axes, and are not written between
//           the two calls. Not under autocast, nor off a CPU, where a matmul may have fewer bits.
// Pays:     by the cost model. The terms are never stored.
// Numerics: reassociating.
// Cost:     constant.
#include <algorithm>
#include <numeric>

#include "passes/algebra/decompose_matmul.h"
#include "passes/layout/layout.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

using Axes = std::vector<int>;

Shape WithRank(Shape shape, int rank) {
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

// The operand as a tensor with one axis for each list, through the views that it already is.
Arg Gather(Rewriter& rewriter, NodeId reader, ValueId operand, const Shape& terms,
           const std::vector<Axes>& lists) {
  const Shape shape =
      WithRank(rewriter.graph().type(operand).shape, static_cast<int>(terms.size()));
  Axes order;
  Shape merged;
  for (const Axes& axes : lists) {
    order.insert(order.end(), axes.begin(), axes.end());
    Size& length = merged.emplace_back(1);
    for (const int axis : axes) length *= terms[axis];
  }
  for (int axis = 0; axis < std::ssize(terms); ++axis) {
    if (std::ranges::count(order, axis) == 0) order.push_back(axis);
  }
  View view = Layout(rewriter).Describe(operand, reader);
  if (view.Reshape(shape)) {
    view.Permute(order);
    if (view.Reshape(merged) && view.IsEmittable(rewriter.graph().type(view.source()).shape))
      return view.Emit(rewriter, ToArg(view.source()), /*fresh=*/false);
  }
  return rewriter.Reshape(rewriter.Permute(rewriter.Reshape(ToArg(operand), shape), order), merged);
}

// In a graph that stays pre-grad, the two passes would take turns wherever cost does not decide.
bool WouldBeDecomposed(const PassContext& context, const Type& left, const Type& right) {
  const Settings& settings = context.settings();
  const bool is_forced =
      settings.Get<bool>("decompose_matmul") && settings.Get<std::string>("until") == "pre_grad" &&
      (context.ignores_cost() || settings.Get<bool>("decompose_matmul.assume_fusion"));
  return is_forced && IsMemoryBound(left, right, context);
}

Outcome Contract(Rewriter& rewriter, NodeId id) {
  const Graph& graph = rewriter.graph();
  if (OpName(graph, id) != "sum.dim_IntList" || graph[id].has_recorded_types) return {};
  const NodeId mul = graph.producer(graph.operand(id, 0));
  if (OpName(graph, mul) != "mul.Tensor" || graph.num_uses(mul) != 1 ||
      graph.num_operands(mul) != 2 || graph[mul].has_recorded_types || graph[id].mode.autocast)
    return {};
  const Type &terms = graph.type(graph.result(mul)), &result = graph.type(graph.result(id));
  const ValueId a = graph.operand(mul, 0), b = graph.operand(mul, 1);
  const auto is_plain = [&](ValueId value) {
    const Type& type = graph.type(value);
    return type.is_tensor() && type.dtype == terms.dtype && type.device == "cpu";
  };
  if ((terms.dtype != DType::kFloat32 && terms.dtype != DType::kFloat64) || terms.numel() == 0 ||
      !is_plain(a) || !is_plain(b) || !is_plain(graph.result(id)))
    return {};

  const Shape left = WithRank(graph.type(a).shape, terms.rank()),
              right = WithRank(graph.type(b).shape, terms.rank());
  const Axes summed = NodeCall(graph, id).axes("dim");
  Axes batch, rows, columns, depth;
  for (int axis = 0; axis < terms.rank(); ++axis) {
    if (terms.shape[axis] == 1) continue;
    const bool is_common = left[axis] == right[axis],
               is_summed = std::ranges::count(summed, axis) > 0;
    if (!is_common && (is_summed || (left[axis] != 1 && right[axis] != 1))) return {};
    (is_summed ? depth : is_common ? batch : right[axis] == 1 ? rows : columns).push_back(axis);
  }
  if (depth.empty() || (rows.empty() && columns.empty())) return {};
  rewriter.RelyOn(mul);

  // Kernels are fastest with one row, and not one column.
  const bool swaps = columns.empty() || (!rows.empty() && columns.front() < rows.front());
  if (swaps) std::swap(rows, columns);
  std::vector<Axes> first = {rows, depth}, second = {depth, columns};
  if (!batch.empty()) {
    first.insert(first.begin(), batch);
    second.insert(second.begin(), batch);
  }
  const Arg x = Gather(rewriter, id, swaps ? b : a, terms.shape, first);
  const Arg y = Gather(rewriter, id, swaps ? a : b, terms.shape, second);
  if (WouldBeDecomposed(rewriter.context(), rewriter.tensor(x), rewriter.tensor(y))) return {};
  const Arg matmul = rewriter.Emit(batch.empty() ? "mm" : "bmm", {x, y});

  Axes kept = batch, order(batch.size() + rows.size() + columns.size());
  for (const Axes* axes : {&rows, &columns}) kept.insert(kept.end(), axes->begin(), axes->end());
  Shape unpacked;
  for (const int axis : kept) unpacked.push_back(terms.shape[axis]);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int place) { return kept[place]; });
  const Arg sorted = std::ranges::is_sorted(order)
                         ? matmul
                         : rewriter.Permute(rewriter.Reshape(matmul, unpacked), order);
  rewriter.Replace(graph.result(id), rewriter.Reshape(sorted, result.shape));
  return rewriter.RefuseIfUnprofitable().value_or(Applied("contraction"));
}

}  // namespace

Pass MakeContractProducts() {
  return {.name = "contract_products",
          .summary = "Turns a multiply and a sum into a matmul",
          .stages = {Stage::kPreGrad},
          .numerics = Numerics::kReassociating,
          .run = ForEachCall({Contract}),
          .needs_normal_form = true};
}

}  // namespace graphopt
