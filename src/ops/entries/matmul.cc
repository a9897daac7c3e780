// Matmuls: the primitives of fixed rank, and matmul, which lowers to them.
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/matmuls.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/entries.h"
#include "ops/geometry.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

struct Operand {
  const char* name;
  int rank;
};

Type FixedRankMatmulType(const Invocation& call, Operand left, Operand right) {
  for (const auto& [name, rank] : {left, right}) {
    const Type& type = call.tensor(name);
    if (type.rank() != rank) Fail("'{}' must be {}-d, not {}", name, rank, ToString(type.shape));
  }
  const Type &a = call.tensor(left.name), &b = call.tensor(right.name);
  if (call.mode().autocast && a.dtype != b.dtype && a.device != "cpu") {
    GiveUp("a GPU's autocast may promote the operands");
  }
  CheckMatmulOperands(a, b);
  Shape matched = b.shape;
  if (left.rank == 3) {  // Unlike matmul, bmm does not broadcast.
    if (!AssumeEqual(a.shape[0], b.shape[0])) {
      Fail("the batch sizes {} and {} differ", a.shape[0], b.shape[0]);
    }
    matched[0] = a.shape[0];
  }
  Type result = call.Fresh(a.dtype, MatmulShape(a.shape, matched));
  if (call.has("beta")) {
    CheckMatmulOperands(a, call.tensor("self"));
    CheckExpands(call.tensor("self").shape, result.shape);
    if (CategoryOf(a.dtype) < Category::kFloat &&
        (call["alpha"].is<Float>() || call["beta"].is<Float>()))
      GiveUp("PyTorch truncates the coefficients of an integer matmul");
  }
  return result;
}

void Multiply(const Evaluation& call, Operand left, Operand right, const Tensor& result) {
  const Lanes rows = ReadLanes(call.data(left.name), {left.rank - 1});
  const Lanes columns = ReadLanes(call.data(right.name), {std::max(right.rank - 2, 0)});
  const size_t batch = left.rank == 3 ? result.shape[0] : 1;
  Elements elements;
  for (size_t row = 0; row < rows.size(); ++row) {
    const size_t width = columns.size() / batch, first = row / (rows.size() / batch) * width;
    for (size_t i = 0; i < width; ++i) elements.push_back(Dot(rows[row], columns[first + i]));
  }
  if (call.has("beta")) {
    const double alpha = call.number("alpha"), beta = call.number("beta");
    const Elements addend = call.data("self").BroadcastTo(result.shape).Read();
    for (size_t i = 0; i < elements.size(); ++i) {
      // A beta of zero ignores the addend, even a NaN.
      elements[i] = alpha * elements[i] + (beta == 0 ? 0 : beta * addend[i]);
    }
  }
  result.Write(elements);
}

// `a @ b`, laid out like the operand whose gradient it is, which spares the optimizer a copy.
Term MatmulLike(const Type& operand, const Term& a, const Term& b) {
  const char* op = operand.rank() == 3 ? "bmm" : "mm";
  const bool is_transposed = operand.strides.end()[-2] == 1 && operand.strides.back() != 1;
  return is_transposed ? b.Transposed().Call(op, a.Transposed()).Transposed() : a.Call(op, b);
}

Term ScaledGradient(const Pullback& p) { return p.has("alpha") ? p.grad() * p["alpha"] : p.grad(); }

Term LeftGradient(const Pullback& p, Operand left, Operand right) {
  const Term grad = ScaledGradient(p), other = p[right.name];
  if (right.rank == 1) return (left.rank == 1 ? grad : grad.Call("unsqueeze", 1)) * other;
  return MatmulLike(p.tensor(left.name), grad, other.Transposed());
}

Term RightGradient(const Pullback& p, Operand left, Operand right) {
  const Term grad = ScaledGradient(p), other = p[left.name];
  if (right.rank == 1) return left.rank == 1 ? grad * other : other.Transposed().Call("mv", grad);
  return MatmulLike(p.tensor(right.name), other.Transposed(), grad);
}

Op& AddMatmul(OpTable& table, std::string_view schema, Operand left, Operand right) {
  Op& op = table.Add(schema);
  if (right.rank > 1) op.Multiplies({left.name, right.name, left.rank});
  if (op.schema.Find("beta") >= 0) op.Takes(OperandRole::kAddend, "self");
  return op
      .Typed(
          [=](const Invocation& call) { return Results{FixedRankMatmulType(call, left, right)}; },
          StrideUse::kIgnored)
      .Evaluated([=](const Evaluation& call, absl::Span<Tensor> results) {
        Multiply(call, left, right, results[0]);
      })
      .Derived("self", [](const Pullback& p) { return p.grad() * p["beta"]; })
      .Derived(left.name, [=](const Pullback& p) { return LeftGradient(p, left, right); })
      .Derived(right.name, [=](const Pullback& p) { return RightGradient(p, left, right); })
      .Costing(MatmulFlops(left.name))
      .UnderAutocast(Autocast::kLower)
      .ToleratesRounding({"self", left.name, right.name});
}

// For a trained matrix on the left, eager's matmul folds a batch on the right into the rows of a
// copy, and saves that. `batch` stands for that operand. Its copy goes again unless it is the
// caller's.
Arg CopyIfFolded(Builder& builder, const Invocation& call, const Arg& batch) {
  if (!call.op().lowering || !call.mode().grad) return batch;
  const Type& left = call.tensor("self");
  Type columns = call.tensor("other");
  const bool is_matrix =
      left.rank() <= 2 || (left.rank() == 3 && columns.rank() == 3 && left.shape[0] == 1);
  if (!left.requires_grad || !is_matrix || columns.rank() < 3) return batch;
  std::swap(columns.shape.back(), columns.shape.end()[-2]);
  std::swap(columns.strides.back(), columns.strides.end()[-2]);
  const Shape folded = {Product(Shape(columns.shape.begin(), columns.shape.end() - 1)),
                        columns.shape.back()};
  return IsViewable(columns, folded) ? batch : builder.Emit("clone", {batch});
}

// Serves matmul, and mm and bmm, whose batched form must not need lowering again.
Arg BatchMatmul(Builder& builder, const Siblings& siblings) {
  const std::string& other = siblings.op().schema.parameters[1].name;
  const Type &a = siblings.tensor("self"), &b = siblings.tensor(other);
  const auto multiply = [&](const Arg& left, const Arg& right) {
    return siblings.op().lowering ? builder.Emit("matmul", {left, right})
                                  : EmitMatmul(builder, left, right);
  };
  if (siblings.shared(other) && b.rank() <= 2) {
    return multiply(siblings.Stacked("self"), siblings[other]);
  }
  if (siblings.shared("self") && b.rank() >= 2) return siblings.op().wide_rule(builder, siblings);
  if (siblings.shared(other) && a.rank() >= 2) {
    const Arg tall =
        EmitWith(builder, siblings, {{"self", siblings.Concatenated("self", a.rank() - 2)}});
    return SplitAmong(builder, tall, -2, LengthsOf(siblings, "self", -2));
  }
  // Each call folds a batch into one mm, but stacked matrices would be copied for each of the
  // batch.
  const Shape shape = StackedShape(siblings, MatmulShape(a.shape, b.shape));
  const auto stacked = [&](std::string_view name) { return Term(builder, siblings.Stacked(name)); };
  if (a.rank() > 2 && b.rank() <= 2) {
    if (siblings.shared("self")) {
      const Arg columns = multiply(siblings["self"], stacked(other).Transposed());
      return builder.MoveAxis(columns, a.rank() - 1, 0);
    }
    const Term right = stacked(other);
    const Arg rows = MergeRows(builder, stacked("self"), /*kept=*/1);
    return builder.Reshape(multiply(rows, b.rank() == 1 ? right.Call("unsqueeze", 2) : right),
                           shape);
  }
  if (a.rank() <= 2 && b.rank() > 2) {
    if (siblings.shared(other))
      return builder.MoveAxis(multiply(stacked("self"), siblings[other]), b.rank() - 2, 0);
    const Term left(builder, StackedToRank(builder, siblings, "self", 2));
    const Term right(builder, CopyIfFolded(builder, siblings, stacked(other)));
    const Arg rows = MergeRows(builder, right.Transposed(), /*kept=*/1);
    const Arg matmul = multiply(rows, left.Transposed());
    return a.rank() == 1 ? builder.Reshape(matmul, shape)
                         : Arg(TransposedResult(builder, matmul, shape));
  }
  // Stacked vectors would pass for a matrix, so each becomes a row or a column first.
  const int rank = std::max({a.rank(), b.rank(), 2});
  const Arg left = siblings.shared(other) ? StackedToRank(builder, siblings, "self", rank)
                                          : SharedOrStacked(builder, siblings, "self", rank);
  const Arg right =
      b.rank() > 1
          ? SharedOrStacked(builder, siblings, other, rank)
          : builder.Emit("unsqueeze", {StackedToRank(builder, siblings, other, rank - 1), rank});
  return builder.Reshape(multiply(left, CopyIfFolded(builder, siblings, right)), shape);
}

Arg BatchAddmm(Builder& builder, const Siblings& siblings) {
  const Size &rows = siblings.tensor("mat1").shape[0], &width = siblings.tensor("mat2").shape[1];
  const auto emit = [&](const char* op, const Arg& addend, const Arg& left, const Arg& right) {
    return builder.Emit(op, {addend, left, right, siblings["beta"], siblings["alpha"]});
  };
  const bool adds_row = siblings.tensor("self").shape == Shape{width};
  if (adds_row && siblings.shared("self") && siblings.shared("mat2")) {
    const Arg tall = emit("addmm", siblings["self"], MergeRows(builder, siblings.Stacked("mat1")),
                          siblings["mat2"]);
    return builder.Reshape(tall, {siblings.count(), rows, width});
  }
  if (adds_row && siblings.shared("mat1")) return siblings.op().wide_rule(builder, siblings);
  const Arg addend = SharedOrStacked(builder, siblings, "self", 2);
  const Arg left = OnePerSibling(builder, siblings, "mat1");
  return emit("baddbmm", addend, left, OnePerSibling(builder, siblings, "mat2"));
}

Arg BatchBaddbmm(Builder& builder, const Siblings& siblings) {
  const Shape shape = InferResults(builder.ops(), siblings).front().shape;
  const auto merged = [&](const Arg& stacked) {
    const Shape& each = builder.tensor(stacked).shape;
    const Arg all = builder.Expand(stacked, {siblings.count(), shape[0], each[2], each[3]});
    return builder.Reshape(all, {shape[0] * siblings.count(), each[2], each[3]});
  };
  const Type& addend = siblings.tensor("self");
  const bool broadcasts = siblings.shared("self") && (addend.rank() < 3 || addend.shape[0] == 1);
  const Arg self =
      broadcasts ? siblings["self"] : merged(StackedToRank(builder, siblings, "self", 3));
  const Arg left = merged(siblings.Stacked("batch1")), right = merged(siblings.Stacked("batch2"));
  const Arg all =
      EmitWith(builder, siblings, {{"self", self}, {"batch1", left}, {"batch2", right}});
  return builder.Reshape(all, StackedShape(siblings, shape));
}

Results MatmulType(const Invocation& call) {
  const Type &a = call.tensor("self"), &b = call.tensor("other");
  Shape shape = MatmulShape(a.shape, b.shape);
  CheckMatmulOperands(a, b);
  return {call.Fresh(a.dtype, std::move(shape))};
}

Arg LowerMatmul(Builder& builder, const Invocation& call) {
  if (call.tensor("self").rank() > 1 && call.tensor("other").rank() > 1) {
    return EmitMatmul(builder, call["self"], CopyIfFolded(builder, call, call["other"]));
  }
  const Arg left = CastAsAutocast(builder, call, "self");
  return EmitMatmul(builder, left,
                    CopyIfFolded(builder, call, CastAsAutocast(builder, call, "other")));
}

}  // namespace

void AddMatmulOps(OpTable& table) {
  AddMatmul(table, "aten.dot(Tensor self, Tensor tensor) -> Tensor", {"self", 1}, {"tensor", 1})
      .UnderAutocast(Autocast::kNone);
  table.Add("aten.vdot(Tensor self, Tensor other) -> Tensor")
      .Strides(StrideUse::kIgnored)
      .TrainedAs([](Builder& builder, const Invocation& call) {
        if (CategoryOf(call.input().dtype) == Category::kComplex) GiveUp("it conjugates");
        return builder.Emit("dot", {call["self"], call["other"]});
      });
  AddMatmul(table, "aten.mv(Tensor self, Tensor vec) -> Tensor", {"self", 2}, {"vec", 1})
      .UnderAutocast(Autocast::kLowerOnGpu);
  AddMatmul(table, "aten.mm(Tensor self, Tensor mat2) -> Tensor", {"self", 2}, {"mat2", 2})
      .Batched(Family::kMatmul, BatchMatmul)
      .Widened(WidenAlong(-1), {{"mat2", -1}});
  AddMatmul(table, "aten.bmm(Tensor self, Tensor mat2) -> Tensor", {"self", 3}, {"mat2", 3})
      .Batched(Family::kMatmul, BatchMatmul)
      .Widened(WidenAlong(-1), {{"mat2", -1}});
  const Op& addmm =
      AddMatmul(
          table,
          "aten.addmm(Tensor self, Tensor mat1, Tensor mat2, *, Scalar beta=1, Scalar alpha=1) "
          "-> Tensor",
          {"mat1", 2}, {"mat2", 2})
          .Batched(Family::kMatmul, BatchAddmm)
          .Widened(WidenAlong(-1), {{"mat2", -1}, {"self", -1}});
  table.AddInPlace(addmm);
  AddMatmul(table,
            "aten.baddbmm(Tensor self, Tensor batch1, Tensor batch2, *, Scalar beta=1, "
            "Scalar alpha=1) -> Tensor",
            {"batch1", 3}, {"batch2", 3})
      .Batched(Family::kMatmul, BatchBaddbmm);

  table.Add("aten.matmul(Tensor self, Tensor other) -> Tensor")
      .Spelled("operator.matmul")
      .Spelled("torch.linalg.matmul")
      .Multiplies({"self", "other"})
      .Typed(MatmulType, StrideUse::kIgnored)
      .LoweredAs(LowerMatmul)
      .Batched(Family::kMatmul, BatchMatmul)
      .Widened(WidenAlong(-1), {{"other", -1}})
      .Costing(MatmulFlops("self"))
      .UnderAutocast(Autocast::kLower)
      .ToleratesRounding({"self", "other"});

  table
      .Add(
          "aten._grouped_mm(Tensor self, Tensor mat2, Tensor? offs=None, Tensor? bias=None, "
          "ScalarType? out_dtype=None) -> Tensor")
      .ToleratesRounding({"self", "mat2"});
}

}  // namespace graphopt
