#include "ops/entries/common/matmuls.h"

#include "ops/entries/common/siblings.h"
#include "ops/rules.h"

namespace graphopt {
namespace {

Shape BatchAxes(const Shape& shape) {
  return shape.size() > 2 ? Shape(shape.begin(), shape.end() - 2) : Shape();
}

// Broadcasts an operand, seen as matrices of the shape `matrix`, to `batch`, and merges those axes.
Arg AsBatchOfMatrices(Builder& builder, const Arg& x, Shape batch, const Shape& matrix) {
  const Size count = Product(batch);
  Shape own = BatchAxes(builder.tensor(x).shape);
  Arg matrices = x;
  if (Product(own) != count) {
    own.insert(own.end(), matrix.begin(), matrix.end());
    batch.insert(batch.end(), matrix.begin(), matrix.end());
    matrices = builder.Expand(builder.Reshape(x, own), batch);
  }
  return builder.Reshape(matrices, {count, matrix[0], matrix[1]});
}

// Whether autograd would make a gradient of `operand` for each matrix of `other`, and sum them.
bool IsSharedWeight(const Type& operand, const Type& other) {
  return operand.requires_grad && operand.rank() >= 2 && Product(BatchAxes(operand.shape)) == 1 &&
         Product(BatchAxes(other.shape)) != 1;
}

Arg AsMatrix(Builder& builder, const Arg& x) {
  const Shape& shape = builder.tensor(x).shape;
  return builder.Reshape(x, {shape.end()[-2], shape.back()});
}

}  // namespace

Shape MatmulShape(const Shape& a, const Shape& b) {
  if (a.empty() || b.empty()) {
    Fail("cannot multiply {} by {}: each needs at least one axis", ToString(a), ToString(b));
  }
  const Size& depth = b[b.size() > 1 ? b.size() - 2 : 0];
  if (!AssumeEqual(a.back(), depth)) {
    Fail("cannot multiply {} by {}: the contracted sizes {} and {} differ", ToString(a),
         ToString(b), a.back(), depth);
  }
  Shape shape = Broadcast(BatchAxes(a), BatchAxes(b));
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  return shape;
}

void CheckMatmulOperands(const Type& a, const Type& b) {
  if (a.dtype != b.dtype) Fail("its operands are both {} and {}", Name(a.dtype), Name(b.dtype));
  if (a.device != b.device) Fail("its operands are on both {} and {}", a.device, b.device);
}

std::function<double(const Invocation&, const Type&)> MatmulFlops(const char* left) {
  return [left](const Invocation& call, const Type& result) {
    return 2 * result.bytes() / ByteWidth(result.dtype) * call.tensor(left).shape.back().Estimate();
  };
}

Arg MergeRows(Builder& builder, const Arg& x, int kept) {
  const Shape& shape = builder.tensor(x).shape;
  Shape merged(shape.begin(), shape.begin() + kept);
  merged.push_back(Product(Shape(shape.begin() + kept, shape.end() - 1)));
  merged.push_back(shape.back());
  return builder.Reshape(x, merged);
}

Term TransposedResult(Builder& builder, const Arg& matmul, Shape shape) {
  if (shape.end()[-2] == 1 || shape.back() == 1) return Term(builder, matmul).Reshape(shape);
  std::swap(shape.end()[-2], shape.back());
  return Term(builder, matmul).Reshape(shape).Transposed();
}

Arg EmitMatmul(Builder& builder, const Arg& a, const Arg& b) {
  const Shape &left = builder.tensor(a).shape, &right = builder.tensor(b).shape;
  const Shape shape = MatmulShape(left, right);
  if (left.size() == 1 && right.size() == 1) return builder.Emit("dot", {a, b});
  if (left.size() == 1 && right.size() == 2) {
    return builder.Emit("mv", {builder.Permute(b, {1, 0}), a});
  }
  if (right.size() <= 2) {
    const Arg matmul = builder.Emit(right.size() == 1 ? "mv" : "mm", {MergeRows(builder, a), b});
    return builder.Reshape(matmul, shape);
  }
  if (IsSharedWeight(builder.tensor(b), builder.tensor(a))) {
    return builder.Reshape(builder.Emit("mm", {MergeRows(builder, a), AsMatrix(builder, b)}),
                           shape);
  }
  if (IsSharedWeight(builder.tensor(a), builder.tensor(b))) {
    const Arg rows = MergeRows(builder, Term(builder, b).Transposed());
    const Arg matmul = builder.Emit("mm", {rows, Term(builder, AsMatrix(builder, a)).Transposed()});
    const Term result = TransposedResult(builder, matmul, shape);
    if (result.type().is_contiguous()) return result;
    return result.Call("clone", Arg::MemoryFormat("contiguous_format"));
  }
  const Shape batch = Broadcast(BatchAxes(left), BatchAxes(right));
  const Size rows = left.size() > 1 ? left[left.size() - 2] : 1;
  const Arg matmul = builder.Emit(
      "bmm", {AsBatchOfMatrices(builder, a, batch, {rows, left.back()}),
              AsBatchOfMatrices(builder, b, batch, {right[right.size() - 2], right.back()})});
  return builder.Reshape(matmul, shape);
}

Arg OnePerSibling(Builder& builder, const Siblings& siblings, std::string_view name) {
  if (!siblings.shared(name)) return siblings.Stacked(name);
  return builder.Expand(siblings[name], StackedShape(siblings, siblings.tensor(name).shape));
}

}  // namespace graphopt
