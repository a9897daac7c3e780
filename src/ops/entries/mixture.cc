// The matmul of a mixture of experts, in which each run of rows meets its own expert's matrix.
#include "ops/entries/common/definitions.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// The runs' lengths are data, so every expert gets all the rows, with zeros for those of others.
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

}  // namespace

// Hugging Face's models call this wherever ATen's grouped matmul refuses their dtype.
void AddMixtureOps(OpTable& table) {
  Define(table,
         "torch.ops.transformers.grouped_mm_fallback(Tensor input, Tensor weight, Tensor offs) -> "
         "Tensor",
         MultiplyRuns);
}

}  // namespace graphopt
