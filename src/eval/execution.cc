#include "eval/execution.h"

#include "eval/inputs.h"
#include "eval/interpreter.h"
#include "eval/precision.h"

namespace graphopt {
namespace {

Inputs BackwardInputs(const ExecutionSetup& setup, const Module& module, const Returned& forward) {
  const Backward& backward = *module.backward;
  std::map<NodeId, Value> values;
  const size_t first_saved = forward.operands.size() - backward.saved.size();
  for (size_t i = 0; i < backward.saved.size(); ++i) {
    Value& saved = values[backward.saved[i]] = forward.operands[first_saved + i];
    if (setup.jitter != nullptr) setup.jitter->ShakeSaved(saved.tensor);
  }
  const Backward& reference = *setup.reference.backward;
  Rng rng(setup.seed, Rng::Purpose::kTangents);
  for (size_t i = 0; i < backward.tangents.size(); ++i) {
    if (!backward.tangents[i]) continue;
    Value& tangent = values[backward.tangents[i]] =
        MakeInput(setup.reference, reference.graph, reference.tangents[i], {}, setup.sizes, rng);
    tangent.precision.tolerance = ToleranceOf(tangent.type);  // Tangents may add up before a cast.
  }
  Inputs inputs;
  for (const NodeId id : Placeholders(backward.graph)) inputs.placeholders.push_back(values.at(id));
  return inputs;
}

}  // namespace

const Gap* Execution::Find(Gap::Kind kind) const {
  for (const std::shared_ptr<const Gap>& gap : lasting_gaps) {
    if (gap->kind == kind) return gap.get();
  }
  return nullptr;
}

Execution Execute(const ExecutionSetup& setup, const Module& module) {
  using Kind = Observation::Kind;
  const Inputs inputs = MakeInputs(setup.reference, module, setup.real, setup.sizes, setup.seed);
  // Another order may round the terms of a matmul whose operands are all inputs.
  for (const Value& input : inputs.placeholders) {
    if (setup.jitter != nullptr) setup.jitter->ShakeResult(input.tensor);
  }
  Interpreter interpreter(setup.ops, module, setup.sizes, setup.seed, setup.dropouts, setup.jitter);
  const Returned forward = interpreter.Run(module.graph, inputs);
  const Returned backward =
      module.backward
          ? interpreter.Run(module.backward->graph, BackwardInputs(setup, module, forward))
          : Returned();

  Execution execution{.structure = {forward.structure},
                      .dropout_draws = interpreter.machine().dropout_draws(),
                      .lasting_gaps = interpreter.lasting_gaps(),
                      .has_gaps = interpreter.has_gaps()};
  const auto observe = [&](Kind kind, std::string name, const Value& value) {
    if (kind == Kind::kInput && interpreter.WasWritten(value)) kind = Kind::kWrittenInput;
    execution.observations.push_back({kind, std::move(name), interpreter.Current(value)});
  };
  std::vector<std::string> names;
  std::vector<bool> is_shared;
  for (const NodeId id : Placeholders(module.graph)) {
    const Value& input = inputs.placeholders[names.size()];
    names.push_back(fmt::format("input '{}'", module.graph[id].label.name));
    is_shared.push_back(setup.real.is_shared(module.graph[id]));
    if (is_shared.back() || interpreter.WasWritten(input))
      observe(Kind::kInput, names.back(), input);
  }
  for (const auto& [target, value] : inputs.attributes) {
    observe(Kind::kInput, fmt::format("attribute '{}'", target), value);
  }
  for (size_t i = 0; i < forward.leaves.size(); ++i) {
    observe(Kind::kOutput, fmt::format("output {}", i), forward.leaves[i]);
  }
  for (size_t i = 0; i < backward.leaves.size(); ++i) {
    if (!is_shared.at(i) && backward.leaves[i].type.kind == Type::Kind::kNone) continue;
    observe(Kind::kGradient, fmt::format("the gradient of {}", names.at(i)), backward.leaves[i]);
  }
  return execution;
}

}  // namespace graphopt
