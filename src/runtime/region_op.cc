#include "runtime/region_op.h"

#include "formats/text.h"
#include "runtime/body.h"

namespace graphopt::tiles {
namespace {

Arg Inline(Builder& builder, const Invocation& call) {
  const Module body = At([] { return "the region's body"; },
                         [&] { return ParseText(call.text("body"), OpTable::BuiltIn()); });
  Args results = Replay(body.graph, builder, call["operands"].items());
  for (Arg& result : results)
    result = builder.Emit("clone", {result, Arg::MemoryFormat("contiguous_format")});
  return Arg::List(results);
}

}  // namespace

void AddRegionOp(OpTable& table) {
  table
      .Add(
          "torch.ops.graphopt.region(Tensor[] operands, str body, int[]? parameters=None) -> "
          "Tensor[]")
      .TrainedAs(Inline)
      .Strides(StrideUse::kIgnored)
      .WithOverhead(4)
      .Is(Trait::kChecksData);
}

}  // namespace graphopt::tiles
