// Who runs the optimized graph: what each call costs there, what is free, and what it does itself.
#pragma once

#include <optional>
#include <string>

#include "analysis/facts.h"
#include "backends/cost.h"

namespace graphopt {

// What the program around the graph does for it.
struct Host {
  bool runs_autograd = false;    // So a call that requires a gradient costs a backward too.
  bool folds_constants = false;  // It computes once what depends on frozen weights alone.
  bool allows_tf32 = false;
  bool is_torch_compile = false;  // It guards the traced sizes, and no tangent is ever None.
};

class Backend {
 public:
  // What it does to a graph by itself, which passes must allow for and need not do.
  struct Behaviour {
    bool fuses_pointwise = false;
    bool picks_layouts = false;  // So the strides of operands, and how views are spelled, are moot.
    bool removes_copies = false;
    bool needs_separate_writes = false;  // After autograd, one `copy_` for each written input.
  };

  virtual ~Backend() = default;

  virtual Cost Price(const Graph& graph, NodeId node) const = 0;
  // What `reader` loses if one of its operands has the type `operand`, where it was contiguous.
  virtual Cost PriceStridedRead(const Graph&, NodeId /*reader*/, const Type& /*operand*/) const {
    return {};
  }
  // What a pointwise call loses, beyond its price, if its rows end within a vector.
  virtual Cost PriceRaggedRows(const Graph&, NodeId) const { return {}; }
  // Why it cannot cast to this FP8 format on a GPU, if it cannot.
  virtual std::optional<std::string> WhyNoGpuCast(DType) const { return std::nullopt; }

  Cost PriceAll(const Module& module) const;
  bool Folds(Facts& facts, NodeId node) const {
    return host.folds_constants && facts.constants()[node];
  }
  // Whether the host has the node's results ready: it folds them, or stores its weights that way.
  bool IsFree(const Graph& graph, Facts& facts, NodeId node) const;

  const Target& target;
  const Host host;
  const Behaviour behaviour;

 protected:
  Backend(const Target& machine, Host around, Behaviour own)
      : target(machine), host(around), behaviour(own) {}

  // Making a tensor takes this many times as long as passing one.
  static constexpr double kItemsPerResult = 3;

  bool HasBackward(const Graph& graph, NodeId node) const;
  // None unless the node is a view. `overhead` and `traffic` are shares of a stock kernel's.
  std::optional<Cost> PriceView(const Graph& graph, NodeId node, double overhead,
                                double traffic) const;
  // The time of passing the node's further operands and results.
  double HandlingSeconds(const Graph& graph, NodeId node) const;
  // `work` with the node's overhead, and with its backward if the host runs one.
  Cost Total(const Graph& graph, NodeId node, Cost work, double overhead,
             double overhead_per_gradient) const;
};

// PyTorch's own kernels, one for each call.
class EagerBackend final : public Backend {
 public:
  explicit EagerBackend(const Target& machine, Host around = {}) : Backend(machine, around, {}) {}

  Cost Price(const Graph& graph, NodeId node) const override;
  Cost PriceStridedRead(const Graph& graph, NodeId reader, const Type& operand) const override;
};

// Inductor or the like, which fuses all but the calls of libraries such as BLAS.
class CodeGenerator final : public Backend {
 public:
  CodeGenerator(const Target& machine, Host around);

  Cost Price(const Graph& graph, NodeId node) const override;
  Cost PriceRaggedRows(const Graph& graph, NodeId node) const override;
  std::optional<std::string> WhyNoGpuCast(DType format) const override;

 private:
  EagerBackend libraries_;
};

}  // namespace graphopt
