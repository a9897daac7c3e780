#include "api/folding.h"

#include "analysis/inference.h"
#include "eval/binding.h"
#include "passes/fold/fold_constants.h"

namespace graphopt {

Assignments FoldingDefaults() {
  // Folding makes each weight row-major by itself, and unlike that pass copies none that is tied.
  return {{"assume_folding", "true"}, {"fold_batch_norm", "true"}, {"orient_products", "false"}};
}

Folding::Folding(const Catalog& catalog, StoredTensors weights)
    : catalog_(catalog), weights_(std::move(weights)) {
  catalog_.registry.passes.push_back(MakeFoldConstants(weights_, folded_));
}

Job Folding::Run(Module& module, Settings settings, PassObservers observers, std::stop_token stop) {
  settings.Declare(catalog_.registry.passes.back().name, {.fallback = true});
  const bool is_for_inference = !settings.Get<bool>("differentiate");
  if (is_for_inference) FreezeForInference(module, *catalog_.ops);
  Job job = RunJob(module, catalog_, settings, std::move(observers), std::move(stop));
  if (is_for_inference) FreezeForInference(module, *catalog_.ops);  // New calls too.
  return job;
}

TensorStreams Folding::FileFor(const Module& module) {
  BindPacks(module.graph, weights_);
  TensorStreams file = AsStreams(KeyWeights(module, weights_));
  for (const NodeId id : module.graph.nodes()) {
    if (!IsWeight(module.graph, id)) continue;
    if (const auto folded = folded_.find(KeyOf(module.graph[id])); folded != folded_.end())
      file.insert(*folded);
  }
  return file;
}

const StoredTensors& Folding::BindAll(const Module& module) {
  for (const NodeId id : module.graph.nodes()) {
    if (!IsWeight(module.graph, id)) continue;
    if (const auto folded = folded_.extract(KeyOf(module.graph[id])))
      weights_.emplace(module.graph[id].label.name, folded.mapped().Collect());
  }
  return weights_;
}

}  // namespace graphopt
