// The settings of Inductor's Triton templates for a matmul, and fitting them to a target.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backends/target.h"
#include "ir/dtype.h"

namespace graphopt {

enum class MatmulOp : uint8_t { kMm, kAddmm, kBmm, kScaledMm };
inline constexpr std::array<std::string_view, 4> kMatmulOpNames = {"mm", "addmm", "bmm",
                                                                   "scaled_mm"};

// `batch` times [m, k] by [k, n]. A size of zero is not known, and only `bmm` has a batch.
struct Matmul {
  MatmulOp op = MatmulOp::kMm;
  std::optional<DType> dtype;
  int64_t batch = 0, m = 0, n = 0, k = 0;
  bool has_mx_scales = false;

  bool is_complete() const {
    return dtype && m > 0 && n > 0 && k > 0 && (batch > 0 || op != MatmulOp::kBmm);
  }
  auto operator<=>(const Matmul&) const = default;
};
inline constexpr auto kMatmulSizes = std::to_array<std::pair<std::string_view, int64_t Matmul::*>>(
    {{"batch", &Matmul::batch}, {"m", &Matmul::m}, {"n", &Matmul::n}, {"k", &Matmul::k}});

// Inductor's templates whose parameters these are: for matrices, for batches, and with TMA.
inline constexpr std::array<std::string_view, 3> kTemplates = {"triton::mm", "triton::bmm",
                                                               "triton::mm_persistent_tma"};

// Zero, or an empty template, is not given.
struct Tiles {
  std::string template_id;
  int64_t block_m = 0, block_n = 0, block_k = 0, stages = 0, warps = 0, group_m = 0;

  bool operator==(const Tiles&) const = default;
};
// Under Inductor's names.
inline constexpr auto kTileParameters =
    std::to_array<std::pair<std::string_view, int64_t Tiles::*>>({{"BLOCK_M", &Tiles::block_m},
                                                                  {"BLOCK_N", &Tiles::block_n},
                                                                  {"BLOCK_K", &Tiles::block_k},
                                                                  {"num_stages", &Tiles::stages},
                                                                  {"num_warps", &Tiles::warps},
                                                                  {"GROUP_M", &Tiles::group_m}});
// No parameter is larger, so that their products fit in 64 bits.
inline constexpr int64_t kMaxTileParameter = 1 << 16;

// As in the table: "op: mm, dtype: bfloat16, m: 16", without what is not given.
std::string ToString(const Matmul& matmul);
std::string ToString(const Tiles& tiles);

// In bytes, for complete tiles.
int64_t SharedMemoryOf(const Tiles& tiles, const Matmul& matmul, const Target& target);

struct Fitting {
  std::optional<Tiles> tiles;  // None if the setting is rejected.
  bool is_notable = false;     // It was changed, rejected or is in doubt, and the user must hear.
  std::string report;
};

// Completes the tiles, and shrinks them if they exceed the target. The matmul must be complete.
Fitting Fit(const Tiles& given, const Matmul& matmul, const Target& target);

}  // namespace graphopt
