// Looking up rows of a table, one at a time or summed in bags.
#include <algorithm>
#include <array>

#include "ops/entries/common/lanes.h"
#include "ops/entries/common/overloads.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// The shape of the table.
const Shape& CheckLookup(const Type& weight, const Type& indices) {
  if (weight.rank() != 2) Fail("the table must be 2-d, not {}", ToString(weight.shape));
  if (indices.dtype != DType::kInt64 && indices.dtype != DType::kInt32) {
    Fail("the indices must be int64 or int32, not {}", Name(indices.dtype));
  }
  return weight.shape;
}

size_t CheckedRow(double index, size_t rows) {
  if (index < 0 || index >= static_cast<double>(rows)) {
    Fail("index {} is out of range for a table of {} rows", index, rows);
  }
  return static_cast<size_t>(index);
}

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

// torch.nn.functional counts a negative padding row from the end; for ATen, -1 means none.
Arg PaddingRow(const Invocation& call, const Arg& none) {
  if (!call.has("padding_idx")) return none;
  const int64_t row = call.integer("padding_idx");
  const Size& rows = CheckLookup(call.tensor("weight"), call.tensor("input"))[0];
  if (SurelyLessEqual(rows, row < 0 ? -(row + 1) : row)) {
    Fail("the padding row {} is out of range for a table of {} rows", row, rows);
  }
  return row < 0 ? rows + row : Size(row);
}

// With `max_norm`, the rows that are looked up are first scaled down in place.
void Renormalize(Builder& builder, const Invocation& call) {
  if (!call.has("max_norm")) return;
  builder.Emit("embedding_renorm_", {builder.Emit("detach", {call["weight"]}), call["input"],
                                     call["max_norm"], call["norm_type"]});
}

void WritesIfRenormalizing(const Invocation& call, Effects& effects) {
  if (call.has("max_norm")) effects.writes.push_back(call["weight"].get<Ref>().index);
}

Arg SpellLookup(Builder& builder, const Invocation& call) {
  Renormalize(builder, call);
  return builder.Emit("embedding", {call["weight"], call["input"], PaddingRow(call, -1),
                                    call["scale_grad_by_freq"], call["sparse"]});
}

void AddLookups(OpTable& table) {
  table
      .Add(
          "aten.embedding(Tensor weight, Tensor indices, SymInt padding_idx=-1, "
          "bool scale_grad_by_freq=False, bool sparse=False) -> Tensor")
      .Typed([](const Invocation& call) { return Results{LookupType(call, "indices")}; },
             StrideUse::kIgnored)
      .Evaluated(LookUp)
      .Derived("weight", TableGradient)
      .ChecksData();
  table
      .Add(
          "torch.nn.functional.embedding(Tensor input, Tensor weight, int? padding_idx=None, "
          "float? max_norm=None, float norm_type=2.0, bool scale_grad_by_freq=False, "
          "bool sparse=False) -> Tensor")
      .NormalizedAs(SpellLookup)
      .WithEffects(WritesIfRenormalizing)
      .Strides(StrideUse::kIgnored)
      .ChecksData();
  table
      .Add(
          "aten.embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, "
          "float norm_type) -> Tensor(a!)")
      .Typed([](const Invocation& call) { return Results{call.input()}; }, StrideUse::kPropagated)
      .ChecksData();
  table
      .Add(
          "aten.embedding_dense_backward(Tensor grad_output, Tensor indices, SymInt num_weights, "
          "SymInt padding_idx, bool scale_grad_by_freq) -> Tensor")
      .Typed(
          [](const Invocation& call) {
            const Type& grad = call.input();
            if (grad.rank() == 0) Fail("the gradient has no axis for the table's columns");
            return Results{call.Fresh(grad.dtype, {call.size("num_weights"), grad.shape.back()})};
          },
          StrideUse::kIgnored)
      .Evaluated(LookUpBackward)
      .BearsRounding({"grad_output"});
}

// The other three results serve the backward, and their shapes depend on the kernel.
Results BagType(const Invocation& call) {
  const Size& width = CheckLookup(call.tensor("weight"), call.tensor("indices"))[1];
  const Shape& offsets = call.tensor("offsets").shape;
  if (offsets.size() != 1) Fail("the offsets must be 1-d, not {}", ToString(offsets));
  const Size bags = offsets[0] - (call.flag("include_last_offset") ? 1 : 0);
  return {call.Fresh(call.tensor("weight").dtype, {bags, width}), {}, {}, {}};
}

// A 2-d input holds one bag in each row.
Arg SpellBags(Builder& builder, const Invocation& call) {
  constexpr auto kModes = std::to_array<std::string_view>({"sum", "mean", "max"});
  const auto* mode = std::ranges::find(kModes, call.text("mode"));
  if (mode == kModes.end()) Fail("unknown mode '{}'", call.text("mode"));
  const Type& input = call.tensor("input");
  if (IsFloat(input.dtype)) GiveUp("the table and the indices are in their former order");
  if (input.rank() != (call.has("offsets") ? 1 : 2)) {
    Fail("the input must be 1-d with offsets, or 2-d without");
  }
  Arg indices = call["input"], offsets = call["offsets"], weights = call["per_sample_weights"];
  if (input.rank() == 2) {
    const Named device{Named::Kind::kDevice, input.device};
    offsets = builder.Emit("arange.start_step",
                           {0, input.numel(), input.shape[1], input.dtype, Arg(), device});
    indices = builder.Reshape(indices, {input.numel()});
    if (!weights.is_none()) weights = builder.Reshape(weights, {input.numel()});
  }
  Renormalize(builder, call);
  const bool has_last = input.rank() == 1 && call.flag("include_last_offset");
  return builder
      .Emit("embedding_bag.padding_idx",
            {call["weight"], indices, offsets, call["scale_grad_by_freq"], mode - kModes.begin(),
             call["sparse"], weights, has_last, PaddingRow(call, Arg())})
      .items()
      .front();
}

void AddBags(OpTable& table) {
  const auto add = [&](std::string_view name, std::string_view options) {
    table
        .Add(fmt::format("aten.{}(Tensor weight, Tensor indices, Tensor offsets, {}) -> "
                         "(Tensor, Tensor, Tensor, Tensor)",
                         name, options))
        .Typed(BagType, StrideUse::kObserved)
        .ChecksData();
  };
  const std::string options =
      "bool scale_grad_by_freq=False, int mode=0, bool sparse=False, "
      "Tensor? per_sample_weights=None, bool include_last_offset=False";
  add("embedding_bag", options);
  add("_embedding_bag", options + ", int padding_idx=-1");
  add("_embedding_bag_forward_only", options + ", int padding_idx=-1");
  add("embedding_bag.padding_idx",
      "bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, "
      "bool include_last_offset, int? padding_idx");
  table
      .Add(
          "torch.nn.functional.embedding_bag(Tensor input, Tensor weight, Tensor? offsets=None, "
          "float? max_norm=None, float norm_type=2, bool scale_grad_by_freq=False, "
          "str mode='mean', bool sparse=False, Tensor? per_sample_weights=None, "
          "bool include_last_offset=False, int? padding_idx=None) -> Tensor")
      .NormalizedAs(SpellBags)
      .WithEffects(WritesIfRenormalizing)
      .ChecksData();
  table
      .Add(
          "aten._embedding_bag_backward(Tensor grad, Tensor indices, Tensor offsets, "
          "Tensor offset2bag, Tensor bag_size, Tensor maximum_indices, SymInt num_weights, "
          "bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, "
          "int padding_idx=-1) -> Tensor")
      .BearsRounding({"grad", "per_sample_weights"});
}

}  // namespace

void AddEmbeddingOps(OpTable& table) {
  AddLookups(table);
  AddBags(table);
}

}  // namespace graphopt
