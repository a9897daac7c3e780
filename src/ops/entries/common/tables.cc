#include "ops/entries/common/tables.h"

#include <absl/container/flat_hash_map.h>

namespace graphopt {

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

Arg PaddingRow(const Invocation& call, const Arg& none) {
  if (!call.has("padding_idx")) return none;
  const int64_t row = call.integer("padding_idx");
  const Size& rows =
      CheckLookup(call.tensor("weight"), call.tensor(call.has("input") ? "input" : "indices"))[0];
  if (!AssumeLessEqual(row < 0 ? -(row + 1) : row, rows - 1)) {
    Fail("the padding row {} is out of range for a table of {} rows", row, rows);
  }
  return row < 0 ? rows + row : Size(row);
}

void Renormalize(Builder& builder, const Invocation& call) {
  if (!call.has("max_norm")) return;
  builder.Emit("embedding_renorm_", {builder.Emit("detach", {call["weight"]}), call["input"],
                                     call["max_norm"], call["norm_type"]});
}

void WritesIfRenormalizing(const Invocation& call, Effects& effects) {
  if (call.has("max_norm")) effects.writes.push_back(call["weight"].get<Ref>().index);
}

ConcatenatedTables::ConcatenatedTables(Builder& builder, const Siblings& siblings)
    : builder_(builder) {
  const bool is_trained = siblings.mode().grad && siblings.tensor("weight").requires_grad;
  if (is_trained && siblings.flag("sparse")) GiveUp("their gradients must stay sparse");
  Args tables;
  absl::flat_hash_map<Arg, Size> start_of;
  for (const Arg& table : siblings.Each("weight")) {
    const Size& rows = builder.tensor(table).shape[0];
    if (!SurelyLessEqual(1, rows)) GiveUp("a table may be empty");
    const auto [entry, is_new] = start_of.emplace(table, height);
    starts.push_back(entry->second);
    heights.push_back(rows);
    if (!is_new) continue;
    tables.push_back(table);
    height += rows;
  }
  count = tables.size();
  if (is_trained && std::cmp_less(count, siblings.count()) && siblings.flag("scale_grad_by_freq"))
    GiveUp("each call counts its own ids");
  weight = count == 1 ? tables.front() : siblings.Cat(tables, 0);
}

Arg ConcatenatedTables::Rows(const Arg& ids, const Arg& table_starts,
                             const Arg& table_heights) const {
  const Term id(builder_, ids);
  const Term is_outside = id.Call("floor_divide", table_heights).Call("ne.Scalar", 0);
  return (id + table_starts).Call("masked_fill.Scalar", is_outside, height);
}

}  // namespace graphopt
