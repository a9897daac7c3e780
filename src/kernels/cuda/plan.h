// Which kernels a cast runs. A Device is a CUDA stream, or a test's loop on the host:
//
//   void Clear(void* memory, int64_t bytes);
//   void Launch(int64_t threads, const Kernel& kernel);
#pragma once

#include <initializer_list>

#include "kernels/arguments.h"
#include "kernels/cuda/threads.h"

namespace graphopt::fp8::cuda {

inline Job JobOf(const Cast& cast) {
  const Layout& layout = cast.layout;
  const auto is_aligned = [](const void* p) { return reinterpret_cast<uintptr_t>(p) % 16 == 0; };
  // The hardware would saturate at the code that stands for an infinity.
  const bool clips_early = cast.recipe.floors && cast.recipe.keeps_infinity;
  return {cast, layout.column_stride == 1 && layout.columns % kBlock == 0 &&
                    layout.row_stride * BytesOf(layout.dtype) % 16 == 0 && is_aligned(cast.wide) &&
                    is_aligned(cast.codes) && !clips_early};
}

template <class Device, Wide kDType, Format kFormat>
struct Plan {
  Device& device;

  static int64_t BlocksOf(const Cast& cast) {
    return cast.layout.rows * CeilDiv(cast.layout.columns, kBlock);
  }

  void Quantize(const Cast& cast, const Cast* by_rows) const {
    const Job job = JobOf(cast);
    ClearScales(cast);
    if (cast.recipe.scaling == Scaling::kRowBlocks)
      return device.Launch(BlocksOf(cast), QuantizeRowBlocks<kDType, kFormat>{job});
    if (cast.recipe.scaling == Scaling::kColumnBlocks) {
      using Kernel = QuantizeColumnBlocks<kDType, kFormat>;
      const bool does_both = by_rows != nullptr && cast.layout.columns % kBlock == 0;
      if (by_rows != nullptr) does_both ? ClearScales(*by_rows) : Quantize(*by_rows, nullptr);
      return device.Launch(
          CeilDiv(cast.layout.rows, kBlock) * CeilDiv(cast.layout.columns, Kernel::kWidth),
          Kernel{job, does_both ? JobOf(*by_rows) : job, does_both});
    }
    device.Launch(BlocksOf(cast), FindMaxima<kDType>{job});
    device.Launch(ScaleBytes(cast.layout, cast.recipe) / 4, TurnMaximaIntoScales{job});
    device.Launch(BlocksOf(cast), DivideByScales<kDType, kFormat>{job});
  }

  void Dequantize(const Cast& cast) const {
    device.Launch(BlocksOf(cast), MultiplyByScales<kDType, kFormat>{JobOf(cast)});
  }

  void ClearScales(const Cast& cast) const {
    if (!cast.recipe.has_blocks() || cast.pads_scales())
      device.Clear(cast.scales, ScaleBytes(cast.layout, cast.recipe));
  }
};

template <Wide kDType, class Device, class Visit>
void WithFormat(Device& device, Format format, const Visit& visit) {
  format == Format::kE4M3 ? visit(Plan<Device, kDType, Format::kE4M3>{device})
                          : visit(Plan<Device, kDType, Format::kE5M2>{device});
}

// Returns what is wrong with the arguments, or null. `by_rows` may go with a cast by columns.
template <class Device>
const char* RunOn(Device& device, const Cast& cast, const Cast* by_rows, bool writes_wide) {
  for (const Cast* each : {&cast, by_rows}) {
    if (const char* fault = each ? FindFault(*each, writes_wide) : nullptr) return fault;
  }
  if (!cast.recipe.has_blocks() && reinterpret_cast<uintptr_t>(cast.scales) % sizeof(float) != 0)
    return "the scales are not aligned as floats";
  const auto run = [&](const auto& plan) {
    writes_wide ? plan.Dequantize(cast) : plan.Quantize(cast, by_rows);
  };
  const Wide dtype = cast.layout.dtype;
  if (dtype == Wide::kBFloat16) WithFormat<Wide::kBFloat16>(device, cast.recipe.format, run);
  if (dtype == Wide::kFloat16) WithFormat<Wide::kFloat16>(device, cast.recipe.format, run);
  if (dtype == Wide::kFloat32) WithFormat<Wide::kFloat32>(device, cast.recipe.format, run);
  return nullptr;
}

}  // namespace graphopt::fp8::cuda
