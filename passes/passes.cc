// The list of passes. Each is declared in its own file, which opens with its contract.
#include "passes/passes.h"

#include <variant>

#include "passes/batch/batch.h"

// The pass that `Pass MakeName()` makes, so that it needs no header.
#define PASS(Name)            \
  [] {                        \
    extern Pass Make##Name(); \
    return Make##Name();      \
  }()

namespace graphopt {
namespace {

using Step =
    std::variant<Pass, std::string>;  // A new pass, or the name of anything defined before.

void Define(Registry& registry, Pipeline pipeline, std::vector<Step> steps) {
  for (Step& step : steps) {
    Pass* pass = std::get_if<Pass>(&step);
    pipeline.steps.push_back(pass != nullptr ? pass->name : std::get<std::string>(step));
    if (pass != nullptr) registry.passes.push_back(std::move(*pass));
  }
  registry.pipelines.push_back(std::move(pipeline));
}

}  // namespace

static Registry MakeRegistry() {
  Registry registry;
  Define(registry,
         {.name = "cleanup",
          .summary = "Removes redundant calls, until nothing changes",
          .repeats = true},
         {
             PASS(RemoveDeadCode),
             PASS(RemoveNoOps),
             PASS(MergeCommonSubexpressions),
             PASS(SimplifyLayout),
         });
  std::vector<Step> batch = {PASS(BatchDropout)};
  std::ranges::move(MakeBatchPasses(), std::back_inserter(batch));
  Define(registry, {"batch", "Batches dropouts, and then all other ops in one run"},
         std::move(batch));

  Define(registry, {"canonicalize", "Phase 1: canonical calls, and no needless in-place ops"},
         {
             "batch_dropout",  // Later on, grad mode has shaped the graph, and must not shape what
                               // is drawn.
             PASS(Normalize),
             PASS(RemoveWrites),
             PASS(ApplyRules),  // Before views are merged, and again once repeats are.
             PASS(PackWeights),
             PASS(Fp8Linear),
             "cleanup",
             "remove_writes",  // A dead reader may have kept one, which would stop a rule.
             PASS(FoldBatchNorm),
             "apply_rules",
         });
  Define(registry, {"combine", "Phase 2: fewer and larger calls"},
         {
             PASS(FuseTiles),
             PASS(ContractProducts),
             "batch",
             PASS(MergeSums),
             "cleanup",
             "contract_products",
             PASS(MergeVectors),
             "cleanup",
         });
  Define(registry,
         {"decompose", "Phase 3: to ATen's core ops, and to a backward if one is asked for"},
         {
             PASS(Lower),
             "cleanup",
             "apply_rules",
             PASS(DecomposeCat),
             PASS(Differentiate),
             "cleanup",
             "batch",
             "cleanup",
             PASS(DecomposeMatmul),
         });
  Define(registry, {"shrink_saved", "Phase 4: fewer bytes saved for the backward"},
         {
             PASS(RecomputeSaved),
             PASS(ActivationQuantization),
             PASS(PackMasks),
             "cleanup",
         });
  Define(registry,
         {"fit_kernels", "Phase 5: the views and layouts that PyTorch's kernels run fastest"},
         {
             PASS(MergeCuts),
             PASS(FuseBias),
             PASS(OrientProducts),
         });

  std::vector<Step> phases = {"canonicalize", "combine", "decompose", "shrink_saved",
                              "fit_kernels"};
  Define(registry,
         {.name = "settle",
          .summary = "Repeats the phases, until nothing changes",
          .repeats = true,
          .is_rerun = true},
         phases);
  phases.emplace_back("settle");
  phases.emplace_back(PASS(PlanMemory));  // Last, since cleanup would merge what it repeats.
  Define(registry, {"default", "From a captured graph to a post-grad one"}, std::move(phases));
  registry.passes.push_back(PASS(LegalizeOps));  // In no pipeline, so it runs after any.
  return registry;
}

const Registry& BuiltInPasses() {
  static const auto* const kRegistry = new Registry(MakeRegistry());
  return *kRegistry;
}

}  // namespace graphopt
