#include "passes/lower/lower.h"

#include "pass/rewriter.h"

namespace graphopt {
namespace {

Outcome Lower(Rewriter& rewriter, NodeId id) {
  const Call* call = rewriter.graph()[id].call;
  if (call == nullptr || !call->op->lowering) return {};
  rewriter.ExpandNode(id, call->op->lowering);
  return Applied("lowering");
}

}  // namespace

Pass MakeLower() {
  return {
      .name = "lower",
      .summary = "Breaks composite ops such as linear into ATen's core, ending the stage pre_grad",
      .numerics = Numerics::kReassociating,
      .run = ForEachCall({Lower}),
      .needs_normal_form = true,
      .produces = Stage::kPostGrad};
}

}  // namespace graphopt
