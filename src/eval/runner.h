// Runs a module on real data: its regions on the runtime, and the rest on the evaluator.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "eval/binding.h"
#include "ops/op_table.h"
#include "runtime/body.h"

namespace graphopt {

struct RunResults {
  StoredTensors results;    // By position: "0", "1" and so on.
  StoredTensors gradients;  // These two are by the key of a weight, or the name of an input.
  StoredTensors written;
};

// It is immutable, so threads may share it. What cannot be run is Invalid, and names the node.
class ModuleRunner {
 public:
  // `weights` are bound. Without `kernels`, the evaluator runs the regions too.
  ModuleRunner(std::shared_ptr<const OpTable> ops, Module module, const StoredTensors& weights,
               const tiles::Kernels* kernels);

  const Module& module() const { return module_; }
  // `inputs` are bound. A tangent that is not among them is all ones.
  RunResults Run(const StoredTensors& inputs, uint64_t seed, const ThreadPool& pool) const;

 private:
  class Frame;

  void CompileRegions(const Graph& graph);
  void FindWrittenInputs();

  std::shared_ptr<const OpTable> ops_;
  Module module_;
  const tiles::Kernels* kernels_;
  absl::flat_hash_map<NodeId, std::shared_ptr<const StoredTensor>> weights_;
  StoredTensors symbolic_weights_;  // Those that have a say in the sizes.
  absl::flat_hash_set<NodeId> written_;
  absl::flat_hash_map<const Call*, std::unique_ptr<tiles::Body>> regions_;
};

}  // namespace graphopt
