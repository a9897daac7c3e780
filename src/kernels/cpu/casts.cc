// The public entry points.
#include "graphopt/casts.h"

#include <array>
#include <exception>
#include <future>
#include <string>
#include <vector>

#include "kernels/arguments.h"
#include "kernels/cpu/tiling.h"

namespace graphopt::fp8 {
namespace {

// A C++ caller lends no pool. Where no thread can be started, this one takes the part.
void RunOnNewThreads(int parts, const std::function<void(int)>& part) {
  std::vector<std::future<void>> others;
  for (int i = 1; i < parts; ++i)
    others.push_back(std::async(std::launch::async | std::launch::deferred, part, i));
  part(0);
  for (std::future<void>& other : others) other.get();
}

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
    const Executor executor{
        .kernels = SupportedKernels().empty() ? nullptr : &SupportedKernels().front(),
        .pool = {threads, RunOnNewThreads},
        .min_elements_per_thread = 1 << 21};  // Starting a thread takes as long as casting a tenth.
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
