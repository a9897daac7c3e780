#include "passes/budget/steady_weights.h"

#include <algorithm>

#include "analysis/node_call.h"

namespace graphopt {

std::vector<bool> FindSteadyWeights(const Module& module, TrainingStep& step) {
  const Graph &forward = module.graph, &backward = module.backward->graph;
  // Casts and concats of weights, as autocast and batching make them, count as weights.
  std::vector<bool> is_weight(step.forward_buffers), is_steady(step.forward_buffers);
  const std::vector<NodeId> inputs = Placeholders(forward);
  const Args& gradients = backward[backward.last()].syntax->args.front().items();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int buffer = step.of_forward[forward.result(inputs[i])].buffer;
    if (buffer == TrainingStep::kNone || forward[inputs[i]].syntax->role == Role::kInput) continue;
    is_weight[buffer] = true;
    is_steady[buffer] =
        step.buffers[buffer].is_saved || (i < gradients.size() && gradients[i].is<Ref>());
  }

  const auto calls = absl::MakeSpan(step.calls).first(step.forward_calls);
  for (const TrainingStep::Call& call : calls) {
    if ((Is(forward, call.node, Trait::kCast) || Is(forward, call.node, Trait::kConcat)) &&
        std::ranges::all_of(call.reads, [&](int read) { return is_weight[read]; })) {
      for (const int made : call.makes) {
        is_weight[made] = true;
        is_steady[made] = step.buffers[made].is_saved;
      }
    }
  }
  // A layer's bias goes with its matrix.
  for (const TrainingStep::Call& call : std::views::reverse(calls)) {
    const auto has_steady = [&](const TrainingStep::Indices& buffers) {
      return std::ranges::any_of(buffers, [&](int buffer) { return is_steady[buffer]; });
    };
    if (!has_steady(call.reads) && !has_steady(call.makes)) continue;
    for (const int read : call.reads) is_steady[read] = is_weight[read];
  }
  return is_steady;
}

}  // namespace graphopt
