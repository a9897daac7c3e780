// The public entry points.
#include "graphopt/casts.h"

#include <array>
#include <exception>
#include <string>

#include "kernels/arguments.h"
#include "kernels/cpu/tiling.h"

namespace graphopt::fp8 {
namespace {

absl::Status Run(std::span<const Cast> casts, bool writes_wide, int threads) {
  const auto explain = [&](const char* cause) {
    return std::string(writes_wide ? "dequantize: " : "quantize: ") + cause;
  };
  if (threads < 1) return absl::InvalidArgumentError(explain("it needs at least one thread"));
  for (const Cast& cast : casts) {
    if (const char* fault = FindFault(cast, writes_wide))
      return absl::InvalidArgumentError(explain(fault));
  }
  try {
    const Executor executor = Executor::Best(threads);
    writes_wide ? executor.Dequantize(casts.front()) : executor.Quantize(casts);
    return absl::OkStatus();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError(explain("there is no memory for a tile's buffer"));
  }
}

}  // namespace

absl::Status Quantize(const void* x, const Layout& layout, const Recipe& recipe,
                      const Output& output, int threads) {
  return Run(std::array{Quantizing(x, layout, recipe, output)}, /*writes_wide=*/false, threads);
}

absl::Status QuantizeBoth(const void* x, const Layout& layout, const Recipe& recipe,
                          const Output& by_rows, const Output& by_columns, int threads) {
  if (!recipe.has_blocks())
    return absl::InvalidArgumentError("quantize: only MXFP8 has two directions");
  return Run(
      std::array{Quantizing(x, layout, WithScaling(recipe, Scaling::kColumnBlocks), by_columns),
                 Quantizing(x, layout, WithScaling(recipe, Scaling::kRowBlocks), by_rows)},
      /*writes_wide=*/false, threads);
}

absl::Status Dequantize(const uint8_t* codes, const void* scales, const Recipe& recipe, void* x,
                        const Layout& layout, int threads) {
  return Run(std::array{Dequantizing(codes, scales, recipe, x, layout)}, /*writes_wide=*/true,
             threads);
}

}  // namespace graphopt::fp8
