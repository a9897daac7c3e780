// Turns a graph into a training program: a forward, and the backward that autograd would run.
//
//   before:  y = exp(x)          after:  forward:   y = exp(x), and y is saved
//                                        backward:  dx = mul(dy, y)
//
// The forward is traced again without writes, autocast or composites (functional_trace.h), and its
// calls' derivative rules then run from last to first (reverse_sweep.h).
//
// Legal:    if each op between an input that requires a gradient and a result has a rule. Anything
//           else is an error that names the node, since there is no graph to fall back on.
// Numerics: reassociating, as lowering is.
#include "analysis/recorded_types.h"
#include "passes/autodiff/functional_trace.h"
#include "passes/autodiff/reverse_sweep.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

void Differentiate(PassContext& context) {
  Module& module = context.module();
  if (module.backward) return;
  Tape forward(context, "forward");
  const std::vector<TracedResult> results = TraceFunctionally(context, forward);
  Backward backward = SweepInReverse(context, forward, results);

  const size_t saved = backward.saved.size();
  forward.graph().subgraphs = std::move(module.graph.subgraphs);
  context.Install(std::move(forward.graph()), std::move(backward));
  ReviewUnreliableTypes(module.graph, context.typer());  // The tape copied what it had no rule for.
  context.Report(context.pass(), module.graph[module.graph.last()].label,
                 Applied("backward", fmt::format("it reads {} values of the forward", saved)));
}

}  // namespace

Pass MakeDifferentiate() {
  return {.name = "differentiate",
          .summary = "Turns a graph into a forward/backward pair, ending the stage pre_grad",
          .numerics = Numerics::kReassociating,
          .sentences = {{"forward", "traced into the post-grad graph"},
                        {"backward", "its gradient is computed in the backward"},
                        {"not-needed", "no result needs a call for it"}},
          .run = Differentiate,
          .kind = Pass::Kind::kLowering,
          .is_opt_in = true,
          .enabled_by = "training",
          .runs_once = true,
          .needs_normal_form = true,
          .produces = Stage::kPostGrad};
}

}  // namespace graphopt
