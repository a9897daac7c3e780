#include "tools/cli/tensor_files.h"

#include "eval/binding.h"
#include "formats/safetensors.h"

namespace graphopt::cli {

GivenData ReadTensorFiles(const Module& module, const TensorFlags& flags) {
  GivenData given;
  if (!flags.weights.empty()) {
    const StoredTensors file = LoadSafetensors(flags.weights, kWeightsFile);
    const ExtraWeights extras = flags.allows_extra ? ExtraWeights::kAllowed : ExtraWeights::kFail;
    given.weights =
        At([&] { return flags.weights; }, [&] { return BindWeights(module, file, extras); });
  }
  if (!flags.inputs.empty()) {
    const StoredTensors file = LoadSafetensors(flags.inputs, kInputsFile);
    At([&] { return flags.inputs; },
       [&] {
         SizeBinding sizes;
         FitSizes(module, given.inputs.emplace(BindInputs(module, file)), sizes);
       });
  }
  return given;
}

}  // namespace graphopt::cli
