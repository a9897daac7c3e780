// The machine that a graph is optimized for, and a first estimate of what a call costs on it.
#pragma once

#include <absl/types/span.h>

#include <string_view>

#include "ir/module.h"

namespace graphopt {

struct Target {
  std::string_view name;
  std::string_view summary;
  double call_seconds;  // Dispatching an op that computes, from Python.
  double view_seconds;  // Dispatching one that only makes a view.
  double item_seconds;  // Each further tensor in a list of operands or results.
  double cache_bytes;
  double cache_bytes_per_second;
  double memory_bytes_per_second;  // For a call whose tensors overflow the cache.
  double flops_per_second;

  double row_seconds = 0;     // Starting an elementwise kernel's innermost loop.
  double matrix_seconds = 0;  // Each matrix of a batched product.
  // PyTorch multiplies wide dtypes with fewer terms than this in a plain loop, at this cost a term.
  double plain_loop_terms = 0, plain_term_seconds = 0;

  // The defaults of the decompositions' thresholds.
  int64_t tall_rows, narrow_columns;

  bool multiplies_fp8 = false;
};

absl::Span<const Target> BuiltInTargets();
// "auto" is the GPU if any input is on one, and otherwise the CPU.
const Target& FindTarget(std::string_view name, const Module& module);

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

// What else decides the time of a call.
struct Runtime {
  bool fuses = false;           // A code generator joins the calls that are no library's.
  bool differentiates = false;  // Autograd runs a backward for each that requires a gradient.
};

Cost EstimateCost(const Graph& graph, NodeId node, const Target& target, Runtime runtime = {});
Cost EstimateCost(const Module& module, const Target& target);

}  // namespace graphopt
