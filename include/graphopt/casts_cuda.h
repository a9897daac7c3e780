// The casts of casts.h for memory on the current CUDA device, with the same bits. They are the
// optional component graphopt::cuda, which needs no library but CUDA's runtime.
//
// Each queues its work on `stream`, and neither waits nor allocates. It returns null, or else a
// static message that says what is wrong. Scales that are floats must be aligned as floats.
#pragma once

#include "graphopt/cast_types.h"
#include "graphopt/export.h"

struct CUstream_st;  // A cudaStream_t points to one.

namespace graphopt::fp8::cuda {

[[nodiscard]] GRAPHOPT_EXPORT const char* Quantize(const void* x, const Layout& layout,
                                                   const Recipe& recipe, const Output& output,
                                                   CUstream_st* stream);

[[nodiscard]] GRAPHOPT_EXPORT const char* QuantizeBoth(const void* x, const Layout& layout,
                                                       const Recipe& recipe, const Output& by_rows,
                                                       const Output& by_columns,
                                                       CUstream_st* stream);

[[nodiscard]] GRAPHOPT_EXPORT const char* Dequantize(const uint8_t* codes, const void* scales,
                                                     const Recipe& recipe, void* x,
                                                     const Layout& layout, CUstream_st* stream);

// Whether there is a current device, and it can run them.
GRAPHOPT_EXPORT bool SupportsDevice();

}  // namespace graphopt::fp8::cuda
