#include "passes/differentiate/differentiate.h"

#include "analysis/doubts.h"
#include "passes/differentiate/functional_trace.h"
#include "passes/differentiate/reverse_sweep.h"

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
  ReviewDoubtfulTypes(module.graph, context.typer());  // The tape copied what it had no rule for.
  context.Report(context.pass(), module.graph[module.graph.last()].label,
                 Applied("backward", fmt::format("it reads {} values of the forward", saved)));
}

}  // namespace

Pass MakeDifferentiate() {
  return {.name = std::string(kDifferentiate),
          .summary = "Turns a graph into a forward/backward pair, ending the stage pre_grad",
          .numerics = Numerics::kReassociating,
          .run = Differentiate,
          .is_opt_in = true,
          .needs_normal_form = true,
          .produces = Stage::kPostGrad};
}

}  // namespace graphopt
