#include "backends/tuning/tiles.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

namespace graphopt {
namespace {

using Parameter = int64_t Tiles::*;

constexpr std::string_view kMm = kTemplates[0], kBmm = kTemplates[1], kTma = kTemplates[2];
// The least that Triton's dot takes, and the most that one of its tensors holds.
constexpr int64_t kMinBlock = 16, kMaxElements = 1 << 20;
// Triton changes the layout of a larger result in several rounds.
constexpr int64_t kMaxResultBytes = 128 << 10;

int64_t Ceiling(int64_t size) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(size)); }
int64_t Floor(int64_t size) { return static_cast<int64_t>(std::bit_floor<uint64_t>(size)); }

std::string WithCommas(int64_t number) { return fmt::to_string(fmt::group_digits(number)); }

int64_t MinBlockK(const Matmul& matmul) {
  return ByteWidth(*matmul.dtype) == 1 ? 2 * kMinBlock : kMinBlock;
}

int64_t StageBytes(const Tiles& tiles, const Matmul& matmul) {
  return ByteWidth(*matmul.dtype) * tiles.block_k * (tiles.block_m + tiles.block_n);
}

int64_t WarpsOf(const Tiles& tiles, const Target& target) {
  if (tiles.warps > 0) return tiles.warps;
  return std::min(std::clamp<int64_t>(tiles.block_m * tiles.block_n / 2048, 2, 8),
                  Floor(target.max_warps));
}

// What Inductor expects: a buffer for every stage, barriers, and in a persistent kernel room to
// change the result's layout while it loads the next tile.
int64_t InductorsEstimate(const Tiles& tiles, const Matmul& matmul) {
  const int64_t stored = matmul.op == MatmulOp::kAddmm ? 4 : ByteWidth(*matmul.dtype);
  return tiles.stages * StageBytes(tiles, matmul) + 128 +
         (tiles.template_id == kTma ? tiles.block_m * (stored * tiles.block_n + 16) : 0);
}

std::optional<std::string> Obstacle(const Tiles& tiles, const Matmul& matmul,
                                    const Target& target) {
  const bool is_scaled = matmul.op == MatmulOp::kScaledMm;
  const DType dtype = *matmul.dtype;
  if (target.shared_memory_bytes == 0 || target.max_warps == 0) {
    return fmt::format("target {} runs no tiles (shared_memory_bytes: {}, max_warps: {})",
                       target.name, target.shared_memory_bytes, target.max_warps);
  }
  const bool takes_dtype =
      is_scaled ? dtype == DType::kFloat8E4M3Fn || dtype == DType::kFloat8E5M2
                : dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32;
  const std::string_view op = kMatmulOpNames[static_cast<size_t>(matmul.op)];
  if (!takes_dtype) return fmt::format("the templates of {} do not take {}", op, Name(dtype));
  if ((tiles.template_id == kBmm) != (matmul.op == MatmulOp::kBmm) ||
      (tiles.template_id == kTma && is_scaled)) {
    return fmt::format("{} is no template of {}", tiles.template_id, op);
  }
  if (matmul.has_mx_scales) {
    return Lacking(target, &Target::multiplies_mxfp8)
        .value_or("Inductor's Triton templates do not take MXFP8 scales");
  }
  if (is_scaled) return Lacking(target, &Target::multiplies_fp8);
  return tiles.template_id == kTma ? Lacking(target, &Target::has_tma) : std::nullopt;
}

// Makes each given parameter one that Triton and the target take, and says why.
std::vector<std::string> Legalize(Tiles& tiles, const Matmul& matmul, const Target& target) {
  std::vector<std::string> reasons;
  for (const auto& [name, parameter] : kTileParameters) {
    int64_t& value = tiles.*parameter;
    if (value == 0 || parameter == &Tiles::stages || parameter == &Tiles::group_m) continue;
    const int64_t least = parameter == &Tiles::warps     ? 1
                          : parameter == &Tiles::block_k ? MinBlockK(matmul)
                                                         : kMinBlock;
    if (value < least || value != Floor(value)) {
      reasons.push_back(fmt::format("{} must be a power of two, from {}", name, least));
      value = std::max(Floor(value), least);
    }
  }
  if (tiles.warps > target.max_warps) {
    reasons.push_back(fmt::format("it needs {} warps, and {} has {}", tiles.warps, target.name,
                                  target.max_warps));
    tiles.warps = Floor(target.max_warps);
  }
  return reasons;
}

// A tile of up to 128 by 128 that covers no more than the matmul, with rows of 128 bytes.
Tiles WithDefaults(Tiles tiles, const Matmul& matmul) {
  const auto fill = [](int64_t& value, int64_t fallback) { value = value > 0 ? value : fallback; };
  fill(tiles.block_m, std::clamp<int64_t>(Ceiling(matmul.m), kMinBlock, 128));
  fill(tiles.block_n, std::clamp<int64_t>(Ceiling(matmul.n), kMinBlock, 128));
  fill(tiles.block_k,
       std::clamp<int64_t>(Ceiling(matmul.k), MinBlockK(matmul), 128 / ByteWidth(*matmul.dtype)));
  fill(tiles.stages, 3);
  fill(tiles.group_m, 8);
  return tiles;
}

bool Fits(const Tiles& tiles, const Matmul& matmul, const Target& target) {
  return SharedMemoryOf(tiles, matmul, target) <= target.shared_memory_bytes &&
         tiles.block_m * tiles.block_n <= kMaxElements;
}

// Shrinks until Inductor's estimate fits too, or nothing can shrink. A deep pipeline goes first,
// and the result's tile last, since that decides how often the operands are read.
Tiles Shrunk(Tiles tiles, const Tiles& fixed, const Matmul& matmul, const Target& target) {
  const auto shrink = [&](Parameter parameter, int64_t least) {
    int64_t& value = tiles.*parameter;
    if (fixed.*parameter > 0 || value <= least) return false;
    value = parameter == &Tiles::stages ? value - 1 : value / 2;
    return true;
  };
  const auto shrink_result = [&](int64_t least) {
    return (tiles.block_m > tiles.block_n && shrink(&Tiles::block_m, least)) ||
           shrink(&Tiles::block_n, least) || shrink(&Tiles::block_m, least);
  };
  while (tiles.block_m * tiles.block_n > kMaxElements && shrink_result(kMinBlock)) {
  }
  while (std::max(InductorsEstimate(tiles, matmul), SharedMemoryOf(tiles, matmul, target)) >
             target.shared_memory_bytes &&
         (shrink(&Tiles::stages, 3) || shrink(&Tiles::block_k, 32) || shrink_result(64) ||
          shrink(&Tiles::stages, 1) || shrink(&Tiles::block_k, MinBlockK(matmul)) ||
          shrink_result(kMinBlock))) {
  }
  return tiles;
}

std::string Changes(const Tiles& given, const Tiles& fitted) {
  std::vector<std::string> changed, added;
  for (const auto& [name, parameter] : kTileParameters) {
    if (given.*parameter == 0) {
      added.push_back(fmt::format("{} {}", name, fitted.*parameter));
    } else if (given.*parameter != fitted.*parameter) {
      changed.push_back(fmt::format("{} {} -> {}", name, given.*parameter, fitted.*parameter));
    }
  }
  return fmt::format("{}{}{}{}", changed.empty() ? "" : "; ", fmt::join(changed, ", "),
                     added.empty() ? "" : "; completed with ", fmt::join(added, ", "));
}

}  // namespace

std::string ToString(const Matmul& matmul) {
  std::string text = fmt::format("op: {}", kMatmulOpNames[static_cast<size_t>(matmul.op)]);
  if (matmul.dtype) text += fmt::format(", dtype: {}", Name(*matmul.dtype));
  for (const auto& [name, size] : kMatmulSizes) {
    if (matmul.*size > 0) text += fmt::format(", {}: {}", name, matmul.*size);
  }
  return text;
}

std::string ToString(const Tiles& tiles) {
  std::vector<std::string> parts;
  if (!tiles.template_id.empty())
    parts.push_back(fmt::format("template_id: \"{}\"", tiles.template_id));
  for (const auto& [name, parameter] : kTileParameters) {
    if (tiles.*parameter > 0) parts.push_back(fmt::format("{}: {}", name, tiles.*parameter));
  }
  return fmt::to_string(fmt::join(parts, ", "));
}

// Fitted to what Triton 3.9 allocates for Inductor's templates, which tests/null_gpu holds it to.
int64_t SharedMemoryOf(const Tiles& tiles, const Matmul& matmul, const Target& target) {
  // Tensor cores that read shared memory by themselves hold one more buffer while they work. They
  // take 64 rows in groups of four warps, and float32 as TF32, which we must expect.
  const bool is_asynchronous =
      target.multiplies_asynchronously && tiles.block_m >= 64 && WarpsOf(tiles, target) >= 4;
  const int64_t buffers = is_asynchronous ? tiles.stages : std::max<int64_t>(tiles.stages - 1, 1);
  // TMA has a barrier for each buffer. The tensor cores that take MXFP8 have an aligned pair too.
  int64_t barriers = tiles.template_id == kTma ? buffers : 0;
  if (is_asynchronous && target.multiplies_mxfp8) barriers += barriers % 2 + 2;
  // After the loop, the same memory serves to change the layout of a result in float32.
  const bool moves_result =
      matmul.op == MatmulOp::kScaledMm || (is_asynchronous && matmul.dtype == DType::kFloat32);
  const int64_t result = std::min(4 * tiles.block_m * tiles.block_n, kMaxResultBytes);
  return std::max(buffers * StageBytes(tiles, matmul) + 8 * barriers, moves_result ? result : 0);
}

Fitting Fit(const Tiles& given, const Matmul& matmul, const Target& target) {
  Tiles legal = given;
  if (legal.template_id.empty()) legal.template_id = matmul.op == MatmulOp::kBmm ? kBmm : kMm;
  if (const std::optional<std::string> obstacle = Obstacle(legal, matmul, target))
    return {.is_notable = true, .report = "rejected: " + *obstacle};
  std::vector<std::string> reasons = Legalize(legal, matmul, target);
  const auto needs = [&](const Tiles& tiles) {
    return fmt::format("needs {} bytes of shared memory, and {} has {}",
                       WithCommas(SharedMemoryOf(tiles, matmul, target)), target.name,
                       WithCommas(target.shared_memory_bytes));
  };

  // What the user left out gives way before anything that they gave.
  const Tiles start = WithDefaults(legal, matmul);
  Tiles tiles = Shrunk(start, legal, matmul, target);
  if (!Fits(tiles, matmul, target)) {
    reasons.push_back(
        tiles.block_m * tiles.block_n > kMaxElements
            ? fmt::format("a tile holds at most {} elements", WithCommas(kMaxElements))
            : "it " + needs(tiles));
    tiles = Shrunk(start, {}, matmul, target);
    if (!Fits(tiles, matmul, target))
      return {.is_notable = true, .report = "rejected: even the smallest tile " + needs(tiles)};
  }
  tiles.warps = WarpsOf(tiles, target);

  std::string report =
      reasons.empty()
          ? fmt::format("kept: it {}{}", needs(tiles), Changes(given, tiles))
          : fmt::format("fitted: {}{}; it now needs {} bytes", fmt::join(reasons, "; "),
                        Changes(given, tiles), WithCommas(SharedMemoryOf(tiles, matmul, target)));
  const int64_t upper = InductorsEstimate(tiles, matmul);
  const bool is_unreliable = upper > target.shared_memory_bytes;
  if (is_unreliable)
    report += fmt::format("; Inductor estimates {}, so it may not launch", WithCommas(upper));
  return {tiles, !reasons.empty() || is_unreliable, report};
}

}  // namespace graphopt
