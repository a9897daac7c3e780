// Runs a program without PyTorch, as `graphopt run` does: docs/weights.md.
#pragma once

#include "graphopt/region_types.h"
#include "graphopt/tensors.h"

namespace graphopt {

struct Outputs {
  HostTensors results;    // By position: "0", "1" and so on.
  HostTensors gradients;  // Of a training program, by the name of the weight or the input.
  HostTensors written;    // The new values of the weights and inputs that the program updates.
};

// It is immutable, so threads may share it. It keeps the weights alive, and needs no program.
class GRAPHOPT_EXPORT Runner {
 public:
  // Forms regions and compiles them. `options` override those of `graphopt run`.
  static absl::StatusOr<Runner> Create(const Program& program, const HostTensors& weights,
                                       const Options& options = {});

  // A training program's tangents are inputs too, and are all ones unless they are given.
  absl::StatusOr<Outputs> Run(const HostTensors& inputs, const ThreadPool& pool = {},
                              uint64_t seed = 0) const;

 private:
  Runner() = default;

  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace graphopt
