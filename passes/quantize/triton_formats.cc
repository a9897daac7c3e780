#include "passes/quantize/triton_formats.h"

#include <algorithm>

namespace graphopt {

std::optional<std::string> LackedByTriton(PassContext& context, DType format) {
  const Graph& graph = context.module().graph;
  const Target& target = context.target();
  const auto is_on_gpu = [&](ValueId value) {
    return graph.type(value).device.starts_with("cuda");
  };
  const bool is_amd = target.name.starts_with("gfx");
  // Of NVIDIA's GPUs, those that multiply FP8 have e4m3fn, and none has a format of AMD's.
  if (!context.runtime().fuses || is_amd || format == DType::kFloat8E5M2 ||
      (format == DType::kFloat8E4M3Fn && target.multiplies_fp8) ||
      std::ranges::none_of(graph.operands(graph.last()), is_on_gpu)) {
    return std::nullopt;
  }
  return fmt::format("Triton has no {} on {}", Name(format), target.name);
}

}  // namespace graphopt
