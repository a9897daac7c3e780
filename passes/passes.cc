#include "passes/passes.h"

#include "passes/algebra/contract_products.h"
#include "passes/algebra/merge_sums.h"
#include "passes/batch/batch.h"
#include "passes/batch/batch_dropout.h"
#include "passes/cleanup/merge_common_subexpressions.h"
#include "passes/cleanup/remove_dead_code.h"
#include "passes/cleanup/remove_no_ops.h"
#include "passes/decompose/decompose_cat.h"
#include "passes/decompose/decompose_matmul.h"
#include "passes/differentiate/differentiate.h"
#include "passes/functional/remove_writes.h"
#include "passes/layout/merge_cuts.h"
#include "passes/layout/merge_vectors.h"
#include "passes/layout/orient_products.h"
#include "passes/layout/simplify_layout.h"
#include "passes/lower/lower.h"
#include "passes/normalize/normalize.h"
#include "passes/pack/pack_weights.h"
#include "passes/quantize/activation_quantization.h"
#include "passes/quantize/fp8_linear.h"
#include "passes/saved/pack_masks.h"
#include "passes/saved/recompute_saved.h"

namespace graphopt {
namespace {

Registry MakeRegistry() {
  Registry registry;
  registry.passes = {
      MakeNormalize(),
      MakeRemoveDeadCode(),
      MakeRemoveNoOps(),
      MakeMergeCommonSubexpressions(),
      MakeSimplifyLayout(),
      MakeRemoveWrites(),
      MakePackWeights(),
      MakeFp8Linear(),
      MakeContractProducts(),
      MakeMergeSums(),
      MakeMergeVectors(),
      MakeMergeCuts(),
      MakeLower(),
      MakeDecomposeCat(),
      MakeDifferentiate(),
      MakeDecomposeMatmul(),
      MakeOrientProducts(),
      MakeRecomputeSaved(),
      MakeActivationQuantization(),
      MakePackMasks(),
      MakeBatchDropout(),
  };
  Pipeline batch{"batch",
                 "Dropout, and then every selection of the batching engine in one run",
                 {"batch_dropout"}};
  for (Pass& selection : MakeBatchPasses()) {
    batch.steps.push_back(registry.passes.emplace_back(std::move(selection)).name);
  }
  registry.pipelines = {
      {"cleanup",
       "The passes that only take away, until none finds anything",
       {"remove_dead_code", "remove_no_ops", "merge_common_subexpressions", "simplify_layout"},
       /*repeats=*/true},
      std::move(batch),
      {"settle",
       "Repeats the passes, until none finds what another has exposed",
       {"normalize", "remove_writes", "cleanup", "contract_products", "batch", "merge_sums",
        "merge_vectors", "lower", "decompose_cat", "decompose_matmul", "orient_products",
        "recompute_saved", "activation_quantization", "pack_masks", "merge_cuts"},
       /*repeats=*/true,
       /*takes_plugins=*/false},
      {"default",
       "From a captured graph to a post-grad one",
       {"batch_dropout",
        "normalize",
        "remove_writes",
        "pack_weights",
        "fp8_linear",
        "cleanup",
        "contract_products",
        "batch",
        "merge_sums",
        "cleanup",
        "contract_products",
        "merge_vectors",
        "cleanup",
        "lower",
        "cleanup",
        "decompose_cat",
        "differentiate",
        "cleanup",
        "batch",
        "cleanup",
        "decompose_matmul",
        "recompute_saved",
        "activation_quantization",
        "pack_masks",
        "cleanup",
        "merge_cuts",
        "settle"}},
  };
  return registry;
}

}  // namespace

const Registry& BuiltInPasses() {
  static const auto* const kRegistry = new Registry(MakeRegistry());
  return *kRegistry;
}

}  // namespace graphopt
