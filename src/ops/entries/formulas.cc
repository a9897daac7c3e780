// Ops that are a short formula in other ops.
#include "ops/entries/common/definitions.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

const Term& Real(const Term& x) {
  if (!IsFloat(x.type().dtype)) GiveUp("its operand is not of floats");
  return x;
}

Term Shrink(const Term& x, const Invocation& call) {
  const Term is_small = Real(x).Call("abs").Call("le.Scalar", call["lambd"]);
  if (call.op().name == "hardshrink") return is_small.Call("where.ScalarSelf", 0, x);
  if (!(call.number("lambd") >= 0)) Fail("lambd is negative");
  return is_small.Call("where.ScalarSelf", 0, x - x.Call("sign") * call["lambd"]);
}

Term Logit(const Term& x, const Invocation& call) {
  const double margin = call.has("eps") ? call.number("eps") : -1;
  if (margin > 0.5) GiveUp("its bounds cross");
  if (Real(x).type().dtype < DType::kFloat32) GiveUp("its bounds would be rounded");
  const Term chance = margin < 0 ? x : x.Call("clamp", margin, 1 - margin);
  return (chance / (1 - chance)).Call("log");
}

Term LogAddExp(const Term& x, const Invocation& call) {
  const Term other(x.builder(), call["other"]);
  const Term larger = Real(x).Call("maximum", Real(other));
  const Term distance = (x - other).Call("abs").Where(x.Call("ne.Tensor", other));
  return larger + (-distance).Call("exp").Call("log1p");
}

Term DiagonalMatrices(const Term& x, const Invocation& call) {
  const int rank = x.type().rank() + 1;
  if (rank == 1) GiveUp("its operand has no axes");
  const int64_t offset = call.integer("offset");
  const Size above = Max(offset, 0), below = Max(Size(offset) * -1, 0);
  const Term places = Iota(x, x.type().shape.back() + above + below);
  const Term columns = x.Call("constant_pad_nd", Arg::List({above, below})).Call("unsqueeze", -2);
  const Term matrices = columns.Where((Along(places, 0, 2) + offset).Call("eq.Tensor", places));
  return Contiguous(
      matrices.Cast(x.type().dtype)
          .Call("movedim.intlist", Arg::List({-2, -1}), Arg::List({call["dim1"], call["dim2"]})));
}

Term Trace(const Term& x, const Invocation& call) {
  RequireNoCpuAutocast(call);
  if (x.type().rank() != 2) Fail("{} is not a matrix", ToString(x.type()));
  return x.Call("diagonal").Call("sum");
}

Term Bucket(const Term& x, const Invocation& call) {
  if (call.tensor("boundaries").rank() != 1) Fail("the boundaries must be a vector");
  const Term is_short =
      x.Call("unsqueeze", -1)
          .Call(call.flag("right") ? "lt.Tensor" : "le.Tensor", call["boundaries"]);
  return Contiguous(is_short.Call("logical_not").Call("sum.dim_IntList", Arg::List({-1})))
      .Cast(call.flag("out_int32") ? DType::kInt32 : DType::kInt64);
}

Term Bilinear(const Term& x, const Invocation& call) {
  const Term y(x.builder(), call["input2"]), weight(x.builder(), call["weight"]);
  const Shape shape = weight.type().shape;
  if (shape.size() != 3 || x.type().rank() == 0 || x.type().rank() != y.type().rank() ||
      call.mode().autocast)
    GiveUp("it takes inputs of one rank and a 3-d weight, outside autocast");
  const Term pairs =
      (x.Call("unsqueeze", -1) * y.Call("unsqueeze", -2)).Call("flatten.using_ints", -2);
  return pairs.Call("linear", weight.Reshape({shape[0], shape[1] * shape[2]}), call["bias"]);
}

// In a mixture of experts, each run of rows meets its own expert's matrix. The runs' lengths are
// data, so here every expert gets all the rows, with zeros for those of the others.
Term MultiplyRuns(const Term& rows, const Invocation& call) {
  const Term weight(rows.builder(), call["weight"]), offsets(rows.builder(), call["offs"]);
  if (rows.type().rank() != 2 || weight.type().rank() != 3 || offsets.type().rank() != 1 ||
      call.mode().autocast) {
    GiveUp("it takes rows, and a matrix and an offset for each expert, outside autocast");
  }
  const Term ends = Along(offsets, 0, 3);
  const Term starts = Along(offsets.Call("constant_pad_nd", Arg::List({1, -1})), 0, 3);
  const Term places = Along(Iota(rows, rows.type().shape[0]), 0, 2);
  const Term is_own =
      places.Call("ge.Tensor", starts).Call("logical_and", places.Call("lt.Tensor", ends));
  return rows.Where(is_own).Call("bmm", weight).Call("sum.dim_IntList", Arg::List({0}));
}

Type CoinsType(const Invocation& call) {
  if (call.has("generator")) GiveUp("it has a generator of its own");
  if (!(call.number("p") >= 0 && call.number("p") <= 1)) Fail("p is not between 0 and 1");
  if (!call.input().is_contiguous()) GiveUp("the order of its draws depends on the kernel");
  return call.Fresh(call.input().dtype, call.input().shape);
}

// What stochastic depth and the dropouts of whole channels draw.
void AddCoins(OpTable& table) {
  Define(table, "aten.bernoulli.p(Tensor self, float p, *, Any? generator=None) -> Tensor",
         CoinsType,
         [](const Term& x, const Invocation& call) {
           return x.Call("rand_like", DType::kFloat32).Call("lt.Scalar", call["p"]);
         })
      .Strides(StrideUse::kObserved)
      .Derived("self", NoGradient)
      .Random();
  table
      .Add(
          "aten.bernoulli_.float(Tensor(a!) self, float p=0.5, *, Any? generator=None) -> "
          "Tensor(a!)")
      .TrainedAs([](Builder& builder, const Invocation& call) {
        const Term self(builder, call["self"]);
        return self.Call("copy_", self.Call("bernoulli.p", call["p"], call["generator"]));
      })
      .Random();
}

}  // namespace

void AddFormulaOps(OpTable& table) {
  Define(table, "aten.hardshrink(Tensor self, Scalar lambd=0.5) -> Tensor", Shrink)
      .Spelled("torch.nn.functional.hardshrink");
  Define(table, "aten.softshrink(Tensor self, Scalar lambd=0.5) -> Tensor", Shrink)
      .Spelled("torch.nn.functional.softshrink");
  Define(table, "aten.logit(Tensor self, float? eps=None) -> Tensor", Logit);
  Define(table, "aten.logaddexp(Tensor self, Tensor other) -> Tensor", LogAddExp);
  Define(table, "aten.diag_embed(Tensor self, int offset=0, int dim1=-2, int dim2=-1) -> Tensor",
         DiagonalMatrices);
  Define(table, "aten.trace(Tensor self) -> Tensor", Trace);
  Define(table,
         "aten.bucketize.Tensor(Tensor self, Tensor boundaries, *, bool out_int32=False, bool "
         "right=False) -> Tensor",
         Bucket);
  Define(table,
         "aten.bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor",
         Bilinear)
      .Spelled("torch.nn.functional.bilinear");
  // Hugging Face's models call this wherever ATen's grouped matmul refuses their dtype.
  Define(table,
         "torch.ops.transformers.grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> "
         "Tensor",
         MultiplyRuns);
  AddCoins(table);
}

}  // namespace graphopt
