// Looking up rows of a table.
#include <algorithm>

#include "ops/entries/common/lanes.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/common/tables.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

Type LookupType(const Invocation& call, const char* indices) {
  Shape shape = call.tensor(indices).shape;
  shape.push_back(CheckLookup(call.tensor("weight"), call.tensor(indices))[1]);
  return call.Fresh(call.tensor("weight").dtype, std::move(shape));
}

void LookUp(const Evaluation& call, absl::Span<Tensor> results) {
  const Tensor table = call.data("weight");
  Lanes rows;
  for (const double index : call.data("indices").Read()) {
    rows.push_back(
        table.Narrow(0, static_cast<int64_t>(CheckedRow(index, table.shape[0])), 1).Read());
  }
  WriteLanes(results[0], {}, rows);
}

void LookUpBackward(const Evaluation& call, absl::Span<Tensor> results) {
  const Elements indices = call.data("indices").Read();
  const Lanes grads = ReadLanes(call.data("grad_output"), {call.input().rank() - 1});
  Lanes rows = ReadLanes(results[0], {1});
  for (size_t i = 0; i < indices.size(); ++i) {
    if (indices[i] == call.number("padding_idx")) continue;
    const auto uses = call.flag("scale_grad_by_freq") ? std::ranges::count(indices, indices[i]) : 1;
    Elements& row = rows[CheckedRow(indices[i], rows.size())];
    for (size_t j = 0; j < row.size(); ++j) row[j] += grads.at(i)[j] / static_cast<double>(uses);
  }
  WriteLanes(results[0], {1}, rows);
}

Arg TableGradient(const Pullback& p) {
  if (p.flag("sparse")) GiveUp("its gradient would be sparse");
  return p.grad().Call("embedding_dense_backward", p["indices"], p.tensor("weight").shape[0],
                       p["padding_idx"], p["scale_grad_by_freq"]);
}

Arg SpellLookup(Builder& builder, const Invocation& call) {
  Renormalize(builder, call);
  return builder.Emit("embedding", {call["weight"], call["input"], PaddingRow(call, -1),
                                    call["scale_grad_by_freq"], call["sparse"]});
}

// Only one row can be told to take no gradient. Others are cut off from it after the lookup.
Arg BatchLookUp(Builder& builder, const Siblings& siblings) {
  const ConcatenatedTables tables(builder, siblings);
  const int axis = siblings.tensor("indices").rank();
  Arg rows = siblings.Stack(siblings.Each("indices"), axis);
  if (tables.count > 1)
    rows = tables.Rows(rows, siblings.Integers(tables.starts), siblings.Integers(tables.heights));

  Shape paddings;
  for (const Arg& row : siblings.Each("padding_idx")) {
    const Size &start = tables.starts[paddings.size()], &height = tables.heights[paddings.size()];
    const int64_t index = builder.size(row).constant();
    const bool pads = index >= 0 && index < height.constant();
    paddings.push_back(pads ? start + index : -1);
  }
  const bool is_uniform = std::ranges::count(paddings, paddings.front()) == siblings.count();
  Term found(builder, EmitWith(builder, siblings,
                               {{"weight", tables.weight},
                                {"indices", rows},
                                {"padding_idx", is_uniform ? paddings.front() : -1}}));
  if (!is_uniform && found.type().requires_grad) {
    const Term is_padding = Term(builder, rows).Call("eq.Tensor", siblings.Integers(paddings));
    found = is_padding.Call("unsqueeze", axis + 1).Call("where.self", found.Call("detach"), found);
  }
  return builder.MoveAxis(found, axis, 0);
}

}  // namespace

void AddEmbeddingOps(OpTable& table) {
  table
      .Add(
          "aten.embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
          "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor")
      .Typed([](const Invocation& call) { return Results{LookupType(call, "indices")}; },
             StrideUse::kIgnored)
      .Evaluated(LookUp)
      .Derived("weight", TableGradient)
      .WithOverhead(2)
      .Batched(Family::kEmbedding, BatchLookUp, {{"weight", 0}, {"padding_idx"}})
      .Is(Trait::kGathers)
      .Is(Trait::kChecksData);
  table
      .Add(
          "torch.nn.functional.embedding(Tensor input, Tensor weight, int? padding_idx=None, "
          "float? max_norm=None, float norm_type=2.0, bool scale_grad_by_freq=False, "
          "bool sparse=False) -> Tensor")
      .NormalizedAs(SpellLookup)
      .Takes(OperandRole::kIndex, "input")
      .WithEffects(WritesIfRenormalizing)
      .Strides(StrideUse::kIgnored)
      .Is(Trait::kChecksData);
  table
      .Add(
          "aten.embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, "
          "float norm_type) -> Tensor(a!)")
      .Typed([](const Invocation& call) { return Results{call.input()}; }, StrideUse::kPropagated)
      .Is(Trait::kChecksData);
  table
      .Add(
          "aten.embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
          "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor")
      .Typed(
          [](const Invocation& call) {
            const Type& grad = call.input();
            if (grad.rank() == 0) Fail("the gradient has no axis for the table's columns");
            const Size rows = Product(Shape(grad.shape.begin(), grad.shape.end() - 1));
            if (!AssumeEqual(rows, call.tensor("indices").numel()))
              Fail("the gradient {} must have a row for each index", ToString(grad.shape));
            return Results{call.Fresh(grad.dtype, {call.size("num_weights"), grad.shape.back()})};
          },
          StrideUse::kIgnored)
      .Evaluated(LookUpBackward)
      .Derived("grad_output",
               [](const Pullback& p) {
                 if (p.flag("scale_grad_by_freq")) GiveUp("it scales by frequency");
                 const Term counts =
                     p["indices"].Call("ne.Scalar", p["padding_idx"]).Call("unsqueeze", -1);
                 return p.grad().Call("embedding", p["indices"]).Where(counts);
               })
      .ToleratesRounding({"grad_output"});
}

}  // namespace graphopt
