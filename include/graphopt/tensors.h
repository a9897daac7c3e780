// Weights, inputs and results, and their files: docs/weights.md.
#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/optimize.h"

namespace graphopt {

// Dense and row-major. Copies share the data, which graphopt never writes to.
struct HostTensor {
  std::string dtype = "float32";
  std::vector<int64_t> shape{};
  std::shared_ptr<const void> data{};
  size_t bytes = 0;  // That `data` points to.

  // Takes over `elements`, whose type must be that of `dtype`.
  template <class Element>
  static HostTensor Of(std::vector<Element> elements, std::vector<int64_t> shape,
                       std::string dtype = "float32") {
    const auto owner = std::make_shared<std::vector<Element>>(std::move(elements));
    return {std::move(dtype),
            std::move(shape),
            {owner, owner->data()},
            owner->size() * sizeof(Element)};
  }
};

// Weights go by their names in a state_dict, and inputs by the names of their placeholders.
using HostTensors = std::map<std::string, HostTensor>;

// These take safetensors. The first maps the file, which must not change while its tensors live.
GRAPHOPT_EXPORT absl::StatusOr<HostTensors> LoadTensors(const std::filesystem::path& path);
GRAPHOPT_EXPORT absl::Status SaveTensors(const HostTensors& tensors,
                                         const std::filesystem::path& path);

// `RunPasses`, and then folds constants, which gives the program other weights. Unless the option
// `training` is set, the result is for inference. A run that fails changes neither.
GRAPHOPT_EXPORT absl::StatusOr<Report> RunPassesAndFold(Program& program, HostTensors& weights,
                                                        const Options& options = {},
                                                        const std::stop_token& stop = {});

// Replaces both files, or neither.
GRAPHOPT_EXPORT absl::Status SaveWithWeights(const Program& program,
                                             const std::filesystem::path& path,
                                             const HostTensors& weights,
                                             const std::filesystem::path& weights_path);

}  // namespace graphopt
