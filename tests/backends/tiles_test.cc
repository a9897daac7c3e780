#include "backends/tuning/tiles.h"

#include <gmock/gmock.h>

#include <bit>
#include <random>

namespace graphopt {
namespace {

using testing::AllOf;
using testing::HasSubstr;

const Matmul kDecode{MatmulOp::kScaledMm, DType::kFloat8E4M3Fn, 0, 16, 4096, 4096};
const Matmul kSquare{MatmulOp::kMm, DType::kBFloat16, 0, 1024, 1024, 1024};
const Tiles kForHopper{"triton::mm", 64, 32, 256, 7, 4, 8};

TEST(TilesTest, KeepsForHopperWhatItFitsForGb10) {
  const Fitting kept = Fit(kForHopper, kDecode, *LoadTarget("sm_90"));
  EXPECT_EQ(kept.tiles, kForHopper);
  EXPECT_FALSE(kept.is_notable);
  const Fitting fitted = Fit(kForHopper, kDecode, *LoadTarget("sm_121"));
  EXPECT_EQ(fitted.tiles, (Tiles{"triton::mm", 64, 32, 256, 4, 4, 8}));
  EXPECT_TRUE(fitted.is_notable);
  EXPECT_THAT(fitted.report,
              AllOf(HasSubstr("147,456"), HasSubstr("101,376"), HasSubstr("num_stages 7 -> 4")));
}

TEST(TilesTest, CountsTheBufferThatAsynchronousProductsHold) {
  const Tiles tiles{"triton::mm", 128, 128, 128, 4, 8, 8};
  const Fitting fitting = Fit(tiles, kSquare, *LoadTarget("sm_90"));
  EXPECT_THAT(fitting.report, AllOf(HasSubstr("needs 262,144"), HasSubstr("num_stages 4 -> 3")));
  EXPECT_EQ(SharedMemoryOf(tiles, kSquare, *LoadTarget("sm_120")), 196608);

  // A file that does not say how its GPU multiplies gets the larger figure.
  std::string file = PrintTarget(*LoadTarget("sm_90"));
  const std::string_view line = "  multiplies_asynchronously: true\n";
  file.erase(file.find(line), line.size());
  EXPECT_EQ(SharedMemoryOf(tiles, kSquare, *LoadTarget(file)), 262144);
}

TEST(TilesTest, WarnsWhereOnlyInductorsEstimateIsOverTheLimit) {
  const Tiles tiles{"triton::mm", 64, 32, 256, 5, 4, 8};
  const Fitting fitting = Fit(tiles, kDecode, *LoadTarget("sm_121"));
  EXPECT_EQ(fitting.tiles, tiles);
  EXPECT_TRUE(fitting.is_notable);
  EXPECT_THAT(fitting.report, HasSubstr("Inductor estimates 123,008"));
}

TEST(TilesTest, RejectionsNameTheLimit) {
  const auto report = [](const Tiles& tiles, const Matmul& product, const std::string& target) {
    const Fitting fitting = Fit(tiles, product, *LoadTarget(target));
    EXPECT_FALSE(fitting.tiles);
    EXPECT_TRUE(fitting.is_notable);
    return fitting.report;
  };
  Matmul mx = kDecode, wide = kSquare;
  mx.has_mx_scales = true;
  wide.dtype = DType::kFloat64;
  EXPECT_THAT(report({}, kDecode, "sm_86"), HasSubstr("sm_86 has no FP8 matmuls"));
  EXPECT_THAT(report({}, mx, "sm_90"), HasSubstr("multiplies_mxfp8: false"));
  EXPECT_THAT(report({}, mx, "sm_100"), HasSubstr("do not take MXFP8 scales"));
  EXPECT_THAT(report({"triton::mm_persistent_tma"}, kSquare, "sm_89"), HasSubstr("has_tma: false"));
  EXPECT_THAT(report({"triton::bmm"}, kSquare, "sm_90"), HasSubstr("no template of mm"));
  EXPECT_THAT(report({}, wide, "sm_90"), HasSubstr("do not take float64"));
  EXPECT_THAT(report({}, kSquare, "cpu"), HasSubstr("runs no tiles"));
  EXPECT_THAT(report({}, kSquare, "{base: sm_90, assumed: {shared_memory_bytes: 1000}}"),
              HasSubstr("even the smallest tile needs 1,024 bytes"));
}

// tests/null_gpu holds the bytes to Triton's.
bool IsWithinLimits(const Tiles& tiles, const Matmul& product, const Target& target) {
  const int64_t width = ByteWidth(*product.dtype), bytes = SharedMemoryOf(tiles, product, target);
  const auto is_power = [](int64_t value, int64_t least) {
    return value >= least && std::has_single_bit<uint64_t>(value);
  };
  return is_power(tiles.block_m, 16) && is_power(tiles.block_n, 16) &&
         is_power(tiles.block_k, width == 1 ? 32 : 16) && is_power(tiles.warps, 1) &&
         tiles.stages >= 1 && tiles.group_m >= 1 && tiles.warps <= target.max_warps &&
         tiles.block_m * tiles.block_n <= 1 << 20 && bytes <= target.shared_memory_bytes;
}

TEST(TilesTest, EveryFittedSettingIsWithinLimitsAndOneThatFitsIsUntouched) {
  std::mt19937 random(1);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  const auto parameter = [&](int64_t least, int doublings) {
    const int64_t kind = below(12);
    return kind < 2 ? 0 : kind == 2 ? 1 + below(kMaxTileParameter) : least << below(doublings);
  };
  const std::vector<std::string> names = BuiltInTargetNames();
  size_t untouched = 0, changed = 0;
  for (int i = 0; i < 30'000; ++i) {
    Target target = *LoadTarget(names[1 + below(std::ssize(names) - 1)]);
    if (below(4) == 0) {
      target.shared_memory_bytes = 2048 + below(300'000);
      target.max_warps = 1 + below(32);
    }
    Matmul product{MatmulOp(below(4)), {}, 3, 1 + below(5000), 1 + below(5000), 1 + below(5000)};
    const bool is_scaled = product.op == MatmulOp::kScaledMm;
    product.dtype = is_scaled ? DType::kFloat8E4M3Fn : below(2) ? DType::kFloat16 : DType::kFloat32;
    const std::string_view name = kTemplates[product.op == MatmulOp::kBmm ? 1
                                             : is_scaled                  ? 0
                                                                          : 2 * below(2)];
    const Tiles given{std::string(name), parameter(16, 6), parameter(16, 6), parameter(16, 5),
                      below(9),          parameter(1, 7),  below(17)};
    // The least demanding way to complete it.
    Tiles least = given;
    const Tiles smallest{"", 16, 16, is_scaled ? 32 : 16, 1, 1, 1};
    for (const auto& [key, each] : kTileParameters) {
      if (least.*each == 0) least.*each = smallest.*each;
    }

    if (given.warps == 0 && least.block_m * least.block_n >= 4 * 2048)  // By default it has more.
      least.warps = std::min<int64_t>(4, std::bit_floor<uint64_t>(target.max_warps));

    const Fitting fitting = Fit(given, product, target);
    SCOPED_TRACE(ToString(product) + "; " + ToString(given) + "; " + fitting.report);
    if (!fitting.tiles) {
      Tiles tiny = smallest;
      tiny.template_id = name;
      ASSERT_TRUE((is_scaled && !target.multiplies_fp8) ||
                  (name.ends_with("tma") && !target.has_tma) ||
                  !IsWithinLimits(tiny, product, target));
      continue;
    }
    ASSERT_TRUE(IsWithinLimits(*fitting.tiles, product, target));
    ASSERT_EQ(Fit(*fitting.tiles, product, target).tiles, fitting.tiles);
    const bool is_untouched = std::ranges::all_of(kTileParameters, [&](const auto& each) {
      return given.*each.second == 0 || given.*each.second == (*fitting.tiles).*each.second;
    });
    ASSERT_EQ(is_untouched, IsWithinLimits(least, product, target));
    ASSERT_TRUE(is_untouched || fitting.is_notable);
    ++(is_untouched ? untouched : changed);
  }
  EXPECT_GT(untouched, 5000);
  EXPECT_GT(changed, 5000);
}

}  // namespace
}  // namespace graphopt
