#include "python/casts.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <stdexcept>

#include "kernels/arguments.h"
#include "kernels/cpu/tiling.h"
#include "python/thread_pool.h"
#ifdef GRAPHOPT_CUDA
#include "graphopt/casts_cuda.h"
#endif

namespace graphopt {
namespace {

using namespace fp8;

using Matrix = std::tuple<uintptr_t, int, int64_t, int64_t, int64_t, int64_t>;
using Stored = std::tuple<uintptr_t, uintptr_t, std::tuple<int, int, bool, bool, bool>>;

std::vector<Cast> ToCasts(const Matrix& matrix, const std::vector<Stored>& sides) {
  const auto& [wide, dtype, rows, columns, row_stride, column_stride] = matrix;
  std::vector<Cast> casts;
  for (const auto& [codes, scales, recipe] : sides) {
    const auto& [format, scaling, floors, swizzled, keeps_infinity] = recipe;
    casts.push_back({reinterpret_cast<void*>(wide),
                     {Wide(dtype), rows, columns, row_stride, column_stride},
                     {Format(format), Scaling(scaling), floors, swizzled, keeps_infinity},
                     reinterpret_cast<uint8_t*>(codes),
                     reinterpret_cast<void*>(scales)});
  }
  return casts;
}

void RaiseIf(const char* fault) {
  if (fault != nullptr) throw std::invalid_argument(fault);
}

void CastOnCpu(const Matrix& matrix, const std::vector<Stored>& sides, bool writes_wide,
               uintptr_t parallel_for, int threads, size_t instruction_set) {
  const std::vector<Cast> casts = ToCasts(matrix, sides);
  for (const Cast& cast : casts) RaiseIf(FindFault(cast, writes_wide));
  const std::span<const Kernels> supported = SupportedKernels();
  const Executor executor{
      instruction_set < supported.size() ? &supported[instruction_set] : nullptr,
      TorchThreadPool(parallel_for, threads)};
  writes_wide ? executor.Dequantize(casts.at(0)) : executor.Quantize(casts);
}

bool CastOnGpu([[maybe_unused]] const Matrix& matrix,
               [[maybe_unused]] const std::vector<Stored>& sides, [[maybe_unused]] bool writes_wide,
               [[maybe_unused]] uintptr_t stream) {
#ifdef GRAPHOPT_CUDA
  if (!cuda::SupportsDevice()) return false;
  const std::vector<Cast> casts = ToCasts(matrix, sides);
  const auto& [wide, layout, recipe, codes, scales] = casts.at(0);
  auto* queue = reinterpret_cast<CUstream_st*>(stream);
  if (writes_wide) {
    RaiseIf(cuda::Dequantize(codes, scales, recipe, wide, layout, queue));
  } else if (casts.size() == 1) {
    RaiseIf(cuda::Quantize(wide, layout, recipe, {codes, scales}, queue));
  } else {
    const Output by_rows{casts[1].codes, casts[1].scales};
    RaiseIf(cuda::QuantizeBoth(wide, layout, recipe, by_rows, {codes, scales}, queue));
  }
  return true;
#else
  return false;
#endif
}

std::vector<std::string_view> InstructionSets() {
  std::vector<std::string_view> names;
  for (const Kernels& kernels : SupportedKernels()) names.emplace_back(kernels.name);
  return names;
}

// It is only advice, so a refusal does not matter.
void AdviseHugePages([[maybe_unused]] uintptr_t start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t first = (start + kHugePage - 1) & -kHugePage, end = (start + bytes) & -kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

void DefineCasts(nanobind::module_& module) {
  module.def("cast_on_cpu", CastOnCpu, nanobind::call_guard<nanobind::gil_scoped_release>());
  module.def("cast_on_gpu", CastOnGpu);
  module.def("instruction_sets", InstructionSets);
  module.def("advise_huge_pages", AdviseHugePages);
}

}  // namespace graphopt
