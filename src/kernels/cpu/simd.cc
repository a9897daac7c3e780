// Compiles the kernels for each target, and lists those that the machine has.
#include "kernels/cpu/simd.h"

#include <type_traits>
#include <vector>

#include "kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET & GRAPHOPT_SIMD_TARGETS
#include "kernels/cpu/dequantize-inl.h"
#include "kernels/cpu/quantize_blocks-inl.h"
#include "kernels/cpu/quantize_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace graphopt::fp8::HWY_NAMESPACE {

template <template <Wide, Format> class Kernel, Wide kDType>
void RunAs(const Tile& tile) {
  tile.recipe.format == Format::kE4M3 ? Kernel<kDType, Format::kE4M3>(tile).Run()
                                      : Kernel<kDType, Format::kE5M2>(tile).Run();
}

template <template <Wide, Format> class Kernel>
void Run(const Tile& tile) {
  switch (tile.dtype) {
    case Wide::kBFloat16:
      return RunAs<Kernel, Wide::kBFloat16>(tile);
    case Wide::kFloat16:
      return RunAs<Kernel, Wide::kFloat16>(tile);
    case Wide::kFloat32:
      return RunAs<Kernel, Wide::kFloat32>(tile);
  }
}

Extent Measure(const Tile& tile) {
  if (tile.dtype == Wide::kFloat32) return MeasureTile<Wide::kFloat32>(tile);
  return tile.dtype == Wide::kFloat16 ? MeasureTile<Wide::kFloat16>(tile)
                                      : MeasureTile<Wide::kBFloat16>(tile);
}

void Quantize(const Tile& tile) {
  tile.recipe.has_blocks() ? Run<BlockQuantizer>(tile) : Run<RowQuantizer>(tile);
}

constexpr Kernels kKernels{nullptr, Measure, Quantize, Run<Dequantizer>};

}  // namespace graphopt::fp8::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#if HWY_ONCE
#include <hwy/targets.h>

namespace graphopt::fp8 {

#include "kernels/supported-inl.h"

void FinishStreams() { hwy::FlushStream(); }

}  // namespace graphopt::fp8
#endif
