#include "passes/quantize/centring.h"

#include <limits>

#include "ops/entries/common/lanes.h"
#include "ops/rules.h"
#include "passes/quantize/calls.h"

namespace graphopt {
namespace {

constexpr double kMinSide = 16;

// A norm that is spelled out sums the products with its input along each row, and over all rows.
bool IsSummedAsInNorm(const Graph& graph, ValueId product, bool may_be_batched = true) {
  for (const Graph::UseId use : graph.uses(product)) {
    const NodeId user = graph[use].user;
    const auto is_summed = [&](ValueId slice) { return IsSummedAsInNorm(graph, slice, false); };
    if (may_be_batched && OnlyMoves(graph, user) &&
        std::ranges::any_of(graph.results(user), is_summed))
      return true;
    if (!IsSum(graph, user)) continue;
    const int last = graph.type(product).rank() - 1;
    const std::vector<int> axes = WorkingAxes(NodeCall(graph, user));
    if (axes == std::vector{last} || axes == AxisRange(0, last)) return true;
  }
  return false;
}

Term AsRow(Builder& builder, const Arg& centre) {
  return Term(builder, centre).Reshape({builder.tensor(centre).shape.front()});
}

}  // namespace

Centring::Centring(const Graph& backward, Tolerance& tolerance) {
  for (const NodeId id : backward.nodes_reversed()) {
    Needs needs{.is_forbidden = !IsLinear(backward, id)};
    if (tolerance.IsGradient(id)) {
      needs.is_wanted =
          IsRowNormBackward(backward, id) ||
          (OpName(backward, id) == "mul.Tensor" && IsSummedAsInNorm(backward, backward.result(id)));
    } else {
      for (const ValueId result : backward.results(id)) {
        needs.is_wanted |= IsWanted(result) && KeepsElementsApart(backward, id);
        needs.is_forbidden |= !IsAllowed(result);
      }
    }
    for (const ValueId operand : backward.operands(id)) {
      needs_[operand].is_wanted |= needs.is_wanted;
      needs_[operand].is_forbidden |= needs.is_forbidden;
    }
  }
}

bool IsWorthCentring(const Type& type) {
  const double columns = type.rank() < 2 ? 0 : type.shape.back().Estimate();
  return columns >= kMinSide && type.numel().Estimate() >= kMinSide * columns;
}

// What is not finite stays in the rest, and adds to no length and no centre.
Centred Centre(const Term& x) {
  const int rank = x.type().rank();
  const Term wide = WithRoomToCentre(x);
  const Term lengths =
      ZeroUnlessFinite(wide.Call("linalg_vector_norm", 2, Arg::List({rank - 1}), true));
  const Term directions = wide * ZeroUnlessFinite(lengths.Call("reciprocal"));
  // As a column it is a statistic, which a later run leaves alone.
  const Term centre =
      ZeroUnlessFinite(Term(x.builder(), x.builder().MoveAxis(directions, rank - 1, 0))
                           .Call("mean.dim", Arg::List(AxisRange(1, rank)), true));
  return {wide.Call("addcmul", lengths, AsRow(x.builder(), centre), -1), lengths, centre};
}

Term Uncentre(Builder& builder, const Centred& parts, DType dtype) {
  const Term rest(builder, parts.rest);
  return Narrowed(rest.Call("addcmul", parts.lengths, AsRow(builder, parts.centre)), rest, dtype);
}

Term ZeroUnlessFinite(const Term& x) { return x.Call("nan_to_num", 0.0, 0.0, 0.0); }

Term WithRoomToCentre(const Term& x) {
  return x.type().dtype == DType::kFloat16 ? x.Cast(DType::kFloat32) : x;
}

Term Narrowed(const Term& x, const Term& rest, DType dtype) {
  if (dtype != DType::kFloat16) return x;
  const Term is_finite =
      rest.Call("abs").Call("ne.Scalar", std::numeric_limits<double>::infinity());
  const double largest = LargestFinite(dtype);  // It may have been rounded past that.
  return is_finite.Call("where.self", x.Call("clamp", -largest, largest), x).Cast(dtype);
}

}  // namespace graphopt
