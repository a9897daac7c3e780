// What a call has to do, whoever runs it: docs/batching.md.
#pragma once

#include "backends/target.h"
#include "ir/module.h"

namespace graphopt {

struct Cost {
  int64_t calls = 0;
  double bytes = 0;
  double flops = 0;
  double seconds = 0;
  double work_seconds = 0;  // The part of `seconds` that grows with the tensors.

  Cost& operator+=(const Cost& other);
};

// An estimate of what a rewrite saves: time, and bytes kept for the backward.
struct Gain {
  double seconds = 0, bytes = 0;
};

// A gather first copies a strided source, at about half the speed of a dense one.
inline constexpr double kTrafficOfStridedCopy = 4;

// The rate of a matmul whose operands have this dtype.
double FlopsPerSecond(const Target& target, DType dtype, bool allows_tf32);
double MovingSeconds(double bytes, const Target& target);

// The `bytes`, `flops` and `work_seconds` of a call that is no view.
Cost MeasureWork(const Graph& graph, NodeId node, const Target& target, bool allows_tf32,
                 bool has_backward);
// How many elements a pointwise kernel takes in its innermost loop.
double RowLength(const Graph& graph, NodeId node);
// What a stock kernel spends on starting its loops, which takes longer than running short ones.
double LoopSeconds(const Graph& graph, NodeId node, double flops, const Target& target);

}  // namespace graphopt
