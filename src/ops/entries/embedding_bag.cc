// Looking up rows of a table, and pooling them in bags.
#include <algorithm>
#include <array>

#include "ops/entries/common/definitions.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/optional_tensors.h"
#include "ops/entries/common/siblings.h"
#include "ops/entries/common/tables.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

constexpr int64_t kMean = 1, kMax = 2;

// The other three results serve the backward, and their shapes depend on the kernel. The last holds
// the id of each maximum.
Results BagType(const Invocation& call) {
  const Type& indices = call.tensor("indices");
  const Size& width = CheckLookup(call.tensor("weight"), indices)[1];
  const Type& offsets = call.tensor("offsets");
  if (offsets.rank() != 1) Fail("the offsets must be 1-d, not {}", ToString(offsets.shape));
  const Size bags = offsets.shape[0] - (call.flag("include_last_offset") ? 1 : 0);
  Results results = {call.Fresh(call.tensor("weight").dtype, {bags, width}), {}, {}, {}};
  if (call.op().name == "_embedding_bag" && call["mode"] == Arg(kMax) &&
      indices.dtype == offsets.dtype)
    results[3] = call.Fresh(indices.dtype, {bags, width});
  return results;
}

Arg CallKernel(Builder& builder, const Invocation& call) {
  Args args(call.args().begin(), call.args().end());
  args[1] = Contiguous({builder, args[1]});
  args[2] = Contiguous({builder, args[2]});
  args.resize(builder.ops()["_embedding_bag"].schema.parameters.size());
  args.back() = PaddingRow(call, -1);
  return builder.Emit("_embedding_bag", std::move(args));
}

void RequireTableLast(const Invocation& call) {
  if (IsFloat(call.tensor("input").dtype))
    GiveUp("the table and the indices are in their former order");
}

// A 2-d input holds one bag in each row.
Arg SpellBags(Builder& builder, const Invocation& call) {
  constexpr auto kModes = std::to_array<std::string_view>({"sum", "mean", "max"});
  const auto* mode = std::ranges::find(kModes, call.text("mode"));
  if (mode == kModes.end()) Fail("unknown mode '{}'", call.text("mode"));
  const Type& input = call.tensor("input");
  RequireTableLast(call);
  if (input.rank() != (call.has("offsets") ? 1 : 2)) {
    Fail("the input must be 1-d with offsets, or 2-d without");
  }
  if (call.has("per_sample_weights") &&
      !AssumeEqualShapes(call.tensor("per_sample_weights").shape, input.shape)) {
    Fail("per_sample_weights must have the input's shape, {}", ToString(input.shape));
  }
  if (call.text("mode") == "max" && (call.flag("sparse") || call.flag("scale_grad_by_freq")))
    Fail("the mode 'max' has neither sparse nor scaled gradients");
  Arg indices = call["input"], offsets = call["offsets"], weights = call["per_sample_weights"];
  if (input.rank() == 2) {
    const Named device{Named::Kind::kDevice, input.device};
    offsets = input.shape[1].is_constant()
                  ? builder.Emit("arange.start_step",
                                 {0, input.numel(), input.shape[1], input.dtype, Arg(), device})
                  : Iota({builder, indices}, input.shape[0], input.dtype) * input.shape[1];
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

// The results that have no type are left as they are.
void PoolBags(const Evaluation& call, absl::Span<Tensor> results) {
  const Lanes table = ReadLanes(call.data("weight"), {1});
  const Elements ids = call.data("indices").Read();
  const Elements weights = ReadOr(call, "per_sample_weights", std::ssize(ids), 1);
  Elements bounds = call.data("offsets").Read();
  if (!call.flag("include_last_offset")) bounds.push_back(static_cast<double>(ids.size()));
  if (bounds.empty() || bounds.front() != 0 || !std::ranges::is_sorted(bounds) ||
      bounds.back() > std::ssize(ids))
    Fail("the offsets must rise from 0 to at most the number of ids");
  const int64_t mode = call.integer("mode");
  Lanes bags = ReadLanes(results[0], {1}), winners = bags;
  for (size_t bag = 0; bag < bags.size(); ++bag) {
    double count = 0;
    for (auto at = static_cast<size_t>(bounds[bag]); at < static_cast<size_t>(bounds[bag + 1]);
         ++at) {
      if (call.has("padding_idx") && ids[at] == call.number("padding_idx")) continue;
      const Elements& row = table[CheckedRow(ids[at], table.size())];
      for (size_t j = 0; j < row.size(); ++j) {
        double& pooled = bags[bag][j];
        if (count == 0 || row[j] > pooled) winners[bag][j] = ids[at];
        pooled =
            mode == kMax && count > 0 ? std::max(pooled, row[j]) : pooled + row[j] * weights[at];
      }
      ++count;
    }
    for (double& pooled : bags[bag]) pooled /= mode == kMean ? std::max(count, 1.0) : 1;
  }
  WriteLanes(results[0], {1}, bags);
  if (IsWanted(results[3])) WriteLanes(results[3], {1}, winners);
}

// The bag of each id. Those that are padding, or lie beyond a last offset, go in one spare bag.
Term BagsOfIds(const Pullback& p, const Size& spare) {
  if (p.tensor("indices").rank() != 1) GiveUp("its ids are no vector");
  const Term ids = p["indices"], offsets = p["offsets"].Cast(DType::kInt64);
  const Size count = ids.type().numel();
  const Term starts = offsets.Call("new_zeros", Arg::List({count + 1}))
                          .Call("index_add", 0, offsets, offsets.Call("ones_like"));
  const Term bags = starts.Call("slice.Tensor", 0, 0, count).Call("cumsum", 0) - 1;
  return bags.Call("masked_fill.Scalar", ids.Call("eq.Scalar", p["padding_idx"]), spare);
}

Arg BagGradients(const Pullback& p) {
  if (p.flag("sparse")) GiveUp("its gradient would be sparse");
  if (p.flag("scale_grad_by_freq")) GiveUp("it scales its gradient by frequency");
  const Size count = p.result().type().shape[0];
  const Term bags = BagsOfIds(p, count);
  const auto sizes = [&] {
    const Term all = bags.Call("new_zeros", Arg::List({count + 1}))
                         .Call("index_add", 0, bags, bags.Call("ones_like"));
    return Along(all.Call("slice.Tensor", 0, 0, count), 0, 2);
  };
  if (p.integer("mode") == kMax) {
    const Term is_filled = sizes().Call("ne.Scalar", 0);
    const Term winners = p.result(3).Cast(DType::kInt64).Where(is_filled);
    return Arg::List(
        {p.Zeros("weight").Call("scatter_add", 0, winners, p.grad().Where(is_filled)), Arg()});
  }
  const Term rows = (p.integer("mode") == kMean ? p.grad() / sizes() : p.grad())
                        .Call("constant_pad_nd", Arg::List({0, 0, 0, 1}))
                        .Call("index_select", 0, bags);
  const Term weighted =
      p.has("per_sample_weights") ? rows * Along(p["per_sample_weights"], 0, 2) : rows;
  const Arg of_table =
      weighted.Call("embedding_dense_backward", p["indices"], p.input().shape[0], -1, false);
  if (!p.Wants("per_sample_weights")) return Arg::List({of_table, Arg()});
  const Term products = rows * p["weight"].Call("embedding", p["indices"]);
  return Arg::List({of_table, products.Call("sum.dim_IntList", Arg::List({1}))});
}

Arg BatchBags(Builder& builder, const Siblings& siblings) {
  if (siblings.flag("include_last_offset")) GiveUp("its last offset would start a bag");
  if (siblings.has("padding_idx")) GiveUp("one call can skip only one padding row");
  if (siblings.tensor("indices").rank() != 1) GiveUp("its ids are no vector");
  const ConcatenatedTables tables(builder, siblings);
  const Shape lengths = LengthsOf(siblings, "indices", 0);
  if (std::ranges::count(lengths, Size(0)) > 0) GiveUp("bad offsets would pass where ids are none");
  Shape firsts;
  Size total;
  for (const Size& length : lengths) firsts.push_back(std::exchange(total, total + length));
  const Arg counts = siblings.Integers(lengths);

  // Offsets that do not rise from zero to their end move their table out of reach.
  const Term offsets(builder, siblings.Stacked("offsets"));
  const Arg ends = builder.Emit(
      "cat",
      {Arg::List({offsets.Call("slice.Tensor", 1, 1), Term(builder, counts).Call("unsqueeze", 1)}),
       1});
  const Term is_bad = offsets.Call("gt.Tensor", ends)
                          .Call("any.dim", 1)
                          .Call("logical_or", offsets.Call("select.int", 1, 0));
  const Term starts = Term(builder, siblings.Integers(tables.starts))
                          .Call("masked_fill.Scalar", is_bad, tables.height);
  const Term owners = Term(builder, counts).Call("repeat_interleave.Tensor", total);
  const Arg rows =
      tables.Rows(siblings.Concatenated("indices", 0), starts.Call("index_select", 0, owners),
                  Term(builder, siblings.Integers(tables.heights)).Call("index_select", 0, owners));
  const Term moved = offsets + Term(builder, siblings.Integers(firsts)).Call("unsqueeze", 1);
  const Arg pooled =
      EmitWith(builder, siblings,
               {{"weight", tables.weight},
                {"indices", rows},
                {"offsets", moved.Reshape({moved.type().numel()})},
                {"per_sample_weights", siblings.Concatenated("per_sample_weights", 0)}});
  return SplitAmong(builder, pooled.items().front(), 0, LengthsOf(siblings, "offsets", 0));
}

// For each position, which of the counts it belongs to.
void AddRepeatInterleave(OpTable& table) {
  table.Add("aten.repeat_interleave.Tensor(Tensor repeats, *, SymInt? output_size=None) -> Tensor")
      .WithOverhead(4.5)
      .Typed(
          [](const Invocation& call) {
            if (call.input().rank() != 1) Fail("the counts must be 1-d");
            return Results{call.Fresh(call.input().dtype, {call.size("output_size")})};
          },
          StrideUse::kIgnored)
      .Evaluated([](const Evaluation& call, absl::Span<Tensor> results) {
        Elements owners;
        double owner = 0;
        for (const double count : call.data("repeats").Read()) {
          if (count < 0 || count > call.number("output_size")) Fail("a count is out of range");
          owners.insert(owners.end(), static_cast<size_t>(count), owner++);
        }
        if (std::ssize(owners) != results[0].shape[0])
          Fail("the counts do not add up to output_size");
        results[0].Write(owners);
      })
      .Differentiable(0)
      .Is(Trait::kChecksData);
}

}  // namespace

void AddBagOps(OpTable& table) {
  AddRepeatInterleave(table);
  const auto add = [&](std::string_view name, std::string_view options) -> Op& {
    return table
        .Add(fmt::format("aten.{}(Tensor weight, Tensor indices, Tensor offsets, {}) -> "
                         "(Tensor, Tensor, Tensor, Tensor)",
                         name, options))
        .Typed(BagType, StrideUse::kObserved)
        .Evaluated(PoolBags)
        .Is(Trait::kGathers)
        .Is(Trait::kChecksData);
  };
  const std::string options =
      "bool scale_grad_by_freq=False, int mode=0, bool sparse=False, "
      "Tensor? per_sample_weights=None, bool include_last_offset=False";
  add("embedding_bag", options).TrainedAs(CallKernel);
  add("_embedding_bag", options + ", int padding_idx=-1")
      .Derived("weight per_sample_weights", BagGradients);
  add("_embedding_bag_forward_only", options + ", int padding_idx=-1");
  add("embedding_bag.padding_idx",
      "bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, "
      "bool include_last_offset, int? padding_idx")
      .TrainedAs(CallKernel)
      .WithOverhead(3.5)
      .Batched(Family::kEmbedding, BatchBags,
               {{"weight", 0}, {"indices", 0}, {"per_sample_weights", 0}});
  table
      .Add(
          "torch.nn.functional.embedding_bag(Tensor input, Tensor weight, Tensor? offsets=None, "
          "float? max_norm=None, float norm_type=2, bool scale_grad_by_freq=False, "
          "str mode='mean', bool sparse=False, Tensor? per_sample_weights=None, "
          "bool include_last_offset=False, int? padding_idx=None) -> Tensor")
      .NormalizedAs(SpellBags)
      .Takes(OperandRole::kIndex, "input")
      .WithEffects([](const Invocation& call, Effects& effects) {
        if (call.has("max_norm")) RequireTableLast(call);
        WritesIfRenormalizing(call, effects);
      })
      .Is(Trait::kChecksData);
  table
      .Add(
          "aten._embedding_bag_backward(Tensor grad, Tensor indices, Tensor offsets, "
          "Tensor offset2bag, Tensor bag_size, Tensor maximum_indices, SymInt num_weights, "
          "bool scale_grad_by_freq, int mode, bool sparse, Tensor? per_sample_weights, "
          "int padding_idx=-1) -> Tensor")
      .ToleratesRounding({"grad", "per_sample_weights"});
}

}  // namespace graphopt
