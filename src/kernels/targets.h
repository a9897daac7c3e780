// The instruction sets that vector kernels are compiled for. Include it before Highway.
#pragma once

// Every further target would add seconds of compiling, and no instruction that the kernels use.
// Highway insists on one that needs no vector unit, and that gets no kernels.
#include <hwy/detect_compiler_arch.h>
#define GRAPHOPT_SIMD_TARGETS (HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON)
#define HWY_DISABLED_TARGETS (~(GRAPHOPT_SIMD_TARGETS | HWY_EMU128 | HWY_SCALAR))
