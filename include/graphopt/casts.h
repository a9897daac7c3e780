// Casts between wide floats and FP8 or MXFP8 on the CPU. docs/casts.md defines every bit.
//
// Pointers need no alignment, and nothing that is written may overlap another argument. `threads`
// is an upper bound: a small matrix gets fewer.
#pragma once

#include <absl/status/status.h>

#include "graphopt/cast_types.h"
#include "graphopt/export.h"

namespace graphopt::fp8 {

GRAPHOPT_EXPORT absl::Status Quantize(const void* x, const Layout& layout, const Recipe& recipe,
                                      const Output& output, int threads = 1);

// MXFP8 in both directions, from one read. The recipe's scaling may be either.
GRAPHOPT_EXPORT absl::Status QuantizeBoth(const void* x, const Layout& layout, const Recipe& recipe,
                                          const Output& by_rows, const Output& by_columns,
                                          int threads = 1);

GRAPHOPT_EXPORT absl::Status Dequantize(const uint8_t* codes, const void* scales,
                                        const Recipe& recipe, void* x, const Layout& layout,
                                        int threads = 1);

}  // namespace graphopt::fp8
