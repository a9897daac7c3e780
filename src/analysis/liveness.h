// Which buffers a graph makes, and how many bytes are live at each step of running it.
#pragma once

#include <functional>
#include <vector>

#include "ir/module.h"

namespace graphopt {

// Which results are views is a guess (see `ViewedOperand`), so this is for estimates only.
class Liveness {
 public:
  struct Schedule {
    std::vector<NodeId> order;  // The graph's own, if empty.
    // Neighbours in that order which run as one step, and whose results share one buffer.
    std::vector<absl::Span<const NodeId>> groups;
  };
  enum class Inputs : uint8_t { kKeptByCaller, kFreedAfterLastUse };

  explicit Liveness(const Graph& graph, const Schedule& schedule = {},
                    const std::function<double(const Type&)>& bytes_of = &Type::bytes);

  // The value that made the buffer in which this one lies.
  ValueId BaseOf(ValueId value) { return bases_[value]; }
  bool IsInput(ValueId value) { return !graph_[graph_.producer(BaseOf(value))].is_call(); }
  double BytesOfBuffer(ValueId value) { return buffers_[BaseOf(value)].bytes; }
  size_t StepOf(NodeId node) { return steps_[node]; }

  double input_bytes() const { return input_bytes_; }
  // For each step, the bytes beyond `input_bytes()` that are live while it runs.
  std::vector<double> LiveBytes(Inputs inputs);

 private:
  struct Buffer {
    double bytes = 0;
    size_t last_use = 0;
  };

  const Graph& graph_;
  SideTable<NodeId, size_t> steps_;
  SideTable<ValueId, ValueId> bases_;
  SideTable<ValueId, Buffer> buffers_;  // By base.
  std::vector<ValueId> all_bases_;
  std::vector<double> allocated_;  // By each step.
  double input_bytes_ = 0;
};

// What a training program keeps alive for its backward: each buffer once, but for the caller's own.
double SavedBytes(const Module& module);

}  // namespace graphopt
