// Lookups in a table that is small enough to be a weight like any other.
#include "runtime/lowerings/lowering.h"

namespace graphopt::tiles {
namespace {

View WithColumns(View indices) {
  indices.extents.push_back(1);
  indices.strides.push_back(0);
  return indices;
}

Views Embedding(const Site& s) {
  TileBuilder& builder = s.builder;
  const View weight = builder.ViewOf(s["weight"]), indices = builder.ViewOf(s["indices"]);
  if (!s.steps.IsShared(weight) || s.steps.IsShared(indices))
    GiveUp("its indices lack the rows, or its table has them");
  const Table table{weight.extents[0], weight.strides[0], s.size("padding_idx").constant()};
  if (table.height > kMaxTableHeight) GiveUp("its table has over {} rows", kMaxTableHeight);
  const View row = weight.Narrow(0, 0, 1).Squeeze(0), result = s.steps.NewTile(s.extents());
  s.steps.UseTable(Step::Kind::kLookUp, table, result, row, WithColumns(indices));

  if (!builder.TakesGradient(s["weight"])) return {result};
  if (s.flag("sparse") || s.flag("scale_grad_by_freq")) GiveUp("its gradient is sparse or scaled");
  builder.OnGradient(result, [&builder, table, row, saved = s["indices"]](const View& gradient) {
    builder.steps.UseTable(Step::Kind::kAddToTable, table, builder.GradientOf(row).view, gradient,
                           WithColumns(builder.Read(saved)));
  });
  return {result};
}

}  // namespace

void AddEmbeddingLowerings(Lowerings& lowerings) { lowerings["embedding"] = {Embedding}; }

}  // namespace graphopt::tiles
