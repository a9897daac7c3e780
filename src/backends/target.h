// The machine that a graph is optimized for.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace graphopt {

// How a figure is known.
enum class Evidence : uint8_t { kMeasured, kPublished, kAssumed };

// Each member has the name of its key in a target file: docs/targets.md.
struct Target {
  std::string name;
  std::string summary;

  double call_seconds = 0;  // Dispatching an op that computes, from Python.
  double view_seconds = 0;  // Dispatching one that only makes a view.
  double item_seconds = 0;  // Each further tensor in a list of operands or results.
  double cache_bytes = 0;
  double cache_bytes_per_second = 0;
  double memory_bytes_per_second = 0;  // For a call whose tensors overflow the cache.
  double flops_per_second = 0;
  double float32_flops_per_second = 0, tf32_flops_per_second = 0;  // Zero if it is no different.

  double row_seconds = 0;     // Starting an elementwise kernel's innermost loop.
  double matrix_seconds = 0;  // Each matrix of a batched matmul.
  // PyTorch multiplies wide dtypes with fewer terms than this in a plain loop, at this cost a term.
  double plain_loop_terms = 0, plain_term_seconds = 0;

  // The defaults of the decompositions' thresholds.
  int64_t tall_rows = 0, narrow_columns = 0;

  // What one block of threads may use.
  int64_t shared_memory_bytes = 0, max_warps = 0;

  bool multiplies_fp8 = false, multiplies_mxfp8 = false;
  bool multiplies_asynchronously = false, has_fused_attention = true;
  bool has_tma = false, gathers = false, gathers_to_cluster = false, scatters = false;

  std::map<std::string_view, Evidence> evidence;  // By key.
};

std::vector<std::string> BuiltInTargetNames();
// Takes a name, a file's path or YAML. A name means NAME.yaml in `folder`, or else a built-in
// target. Throws Invalid, naming the line and the cause.
std::shared_ptr<const Target> LoadTarget(const std::string& source, const std::string& folder = {});
inline bool IsTargetName(std::string_view source) {
  return source.find_first_of("./{\n") == std::string_view::npos;
}
// As a file that needs no other.
std::string PrintTarget(const Target& target);

// The words for a refusal, if the target lacks the feature.
std::optional<std::string> Lacking(const Target& target, bool Target::* feature);

}  // namespace graphopt
