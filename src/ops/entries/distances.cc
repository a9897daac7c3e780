// What is built on vector norms: the norms of matrices, distances and weight normalization.
#include <cmath>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

Arg MatrixNorm(Builder& builder, const Invocation& call) {
  const Term x(builder, call["self"]);
  std::vector<int> axes = WorkingAxes(call);
  if (axes.size() != 2 || call["dim"] == Arg::List({})) GiveUp("it takes two axes");
  if (call["ord"] == Arg("fro"))
    return x.Call("linalg_vector_norm", 2, Arg::List(axes), call["keepdim"], call["dtype"]);
  const double order = call["ord"].is<std::string>() ? 2 : call.number("ord");
  if (std::abs(order) != 1 && !std::isinf(order)) GiveUp("it needs singular values");
  if (std::isinf(order)) std::swap(axes[0], axes[1]);
  if (!SurelyLessEqual(1, x.type().numel())) GiveUp("the matrices may be empty");
  return x.Call("linalg_vector_norm", 1, Arg::List({axes[0]}), true, call["dtype"])
      .Call(order > 0 ? "amax" : "amin", Arg::List(axes), call["keepdim"]);
}

Arg AnyNorm(Builder& builder, const Invocation& call) {
  const size_t axes = WorkingAxes(call).size();
  if (call["dim"] == Arg::List({}) ||
      ((call.has("ord") || call.has("dim")) && axes != 1 && axes != 2))
    GiveUp("it takes one axis or two");
  if (call["ord"].is<std::string>() || (call.has("ord") && axes == 2))
    return MatrixNorm(builder, call);
  return builder.Emit("linalg_vector_norm", {call["self"], call.has("ord") ? call["ord"] : Arg(2),
                                             call["dim"], call["keepdim"], call["dtype"]});
}

// Of the rows of `differences`.
Term Length(const Term& differences, double order) {
  if (!IsFloat(differences.type().dtype) || !(order >= 0))
    Fail("it takes floats, and an order that is not negative");
  if (order == 0)
    return differences.Call("sign").Call("abs").Call("sum.dim_IntList", Arg::List({-1}));
  return Contiguous(differences.Call("linalg_vector_norm", order, Arg::List({-1})));
}

Term DistancesBetween(const Term& a, const Invocation& call) {
  const Term b(a.builder(), call["x2"]);
  if (a.type().rank() < 2 || b.type().rank() < 2 ||
      !AssumeEqual(a.type().shape.back(), b.type().shape.back())) {
    Fail("{} and {} do not hold rows of one length", ToString(a.type()), ToString(b.type()));
  }
  return Length(a.Call("unsqueeze", -2) - b.Call("unsqueeze", -3), call.number("p"));
}

Term DistancesWithin(const Term& x, const Invocation& call) {
  if (x.type().rank() != 2) Fail("{} is not a matrix", ToString(x.type()));
  const Size& rows = x.type().shape[0];
  const std::vector<Term> pairs = Unpack(Term(x.builder(), rows)
                                             .Call("triu_indices", rows, 1, DType::kInt64, Arg(),
                                                   Named{Named::Kind::kDevice, x.type().device})
                                             .Call("unbind.int", 0));
  return Length(x.Call("index_select", 0, pairs[0]) - x.Call("index_select", 0, pairs[1]),
                call.number("p"));
}

// An axis of -1 stands for none.
Term NormalizeWeight(const Term& v, const Invocation& call) {
  const int rank = v.type().rank();
  const int64_t kept = call.integer("dim");
  if (rank < 2 || !v.type().is_contiguous()) GiveUp("the weight is a vector, or is not contiguous");
  std::vector<int> axes = AxisRange(0, rank);
  if (kept != -1) std::erase(axes, WrapAxis(kept, rank));
  const Term norm = AtLeastFloat32(v).Call("linalg_vector_norm", 2, Arg::List(axes), true);
  return (v * (Term(v.builder(), call["g"]) / norm)).Cast(v.type().dtype);
}

}  // namespace

void AddDistanceOps(OpTable& table) {
  const auto add_norm = [&](std::string_view name, std::string_view overload, Expansion form) {
    table
        .Add(fmt::format(
            "aten.linalg_{}.{}, bool keepdim=False, *, ScalarType? dtype=None) -> Tensor", name,
            overload))
        .Spelled(fmt::format("torch.linalg.{}", name))
        .NormalizedAs(std::move(form))
        .Strides(StrideUse::kIgnored);
  };
  add_norm("matrix_norm", "default(Tensor self, Scalar ord, Axis[] dim=[-2, -1]", MatrixNorm);
  add_norm("matrix_norm", "str_ord(Tensor self, str ord='fro', Axis[] dim=[-2, -1]", MatrixNorm);
  add_norm("norm", "default(Tensor self, Scalar? ord=None, Axis[1]? dim=None", AnyNorm);
  add_norm("norm", "ord_str(Tensor self, str ord, Axis[1]? dim=None", AnyNorm);

  Define(
      table,
      "aten.norm.ScalarOpt_dim(Tensor self, Scalar? p, Axis[1] dim, bool keepdim=False) -> Tensor",
      [](const Term& x, const Invocation& call) {
        return x.Call("linalg_vector_norm", call.has("p") ? call["p"] : Arg(2), call["dim"],
                      call["keepdim"]);
      })
      .Strides(StrideUse::kIgnored);
  Define(table, "aten._cdist_forward(Tensor x1, Tensor x2, float p, int? compute_mode) -> Tensor",
         DistancesBetween);
  Define(table, "aten.cdist(Tensor x1, Tensor x2, float p=2.0, int? compute_mode=None) -> Tensor",
         DistancesBetween)
      .UnderAutocast(Autocast::kFloat32);
  Define(table, "aten._pdist_forward(Tensor self, float p=2.0) -> Tensor", DistancesWithin);
  Define(table, "aten._weight_norm(Tensor v, Tensor g, int dim=0) -> Tensor", NormalizeWeight);
}

}  // namespace graphopt
