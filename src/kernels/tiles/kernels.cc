// Compiles the kernels for each target, and lists those that the machine has.
#include "kernels/tiles/kernels.h"

#include <vector>

#include "kernels/targets.h"

// An array stays in registers only if the loops over it are gone.
#define GRAPHOPT_UNROLL _Pragma("GCC unroll 32")

#define GRAPHOPT_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/tiles/kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET & GRAPHOPT_SIMD_TARGETS
#include "kernels/tiles/map-inl.h"
#include "kernels/tiles/matmul-inl.h"
#include "kernels/tiles/weight_gradients-inl.h"

namespace graphopt::tiles::HWY_NAMESPACE {
constexpr Kernels kKernels{nullptr,      MapsOf(std::make_index_sequence<kFunctions>()),
                           Matmul,       SumRows,
                           OuterProduct, Transpose};
}  // namespace graphopt::tiles::HWY_NAMESPACE
#endif

#if HWY_ONCE
#include <hwy/targets.h>

namespace graphopt::tiles {
#include "kernels/supported-inl.h"
}  // namespace graphopt::tiles
#endif
