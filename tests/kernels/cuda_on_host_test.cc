// Runs the threads of the CUDA kernels on the host, and holds them to the reference.
#include <gmock/gmock.h>

#include "kernels/cuda/plan.h"
#include "tests/kernels/cases.h"

namespace graphopt::fp8::cuda {
namespace {

struct Host {
  void Clear(void* memory, int64_t bytes) { memset(memory, 0, bytes); }

  template <class Kernel>
  void Launch(int64_t threads, const Kernel& kernel) {
    while (threads-- > 0) kernel(threads);
  }
};

void RunOnHost(const Cast& cast, const Cast* by_rows, bool writes_wide) {
  Host host;
  ASSERT_STREQ(RunOn(host, cast, by_rows, writes_wide), nullptr);
}

using CudaOnHostTest = testing::TestWithParam<Wide>;

TEST_P(CudaOnHostTest, ThreadsGiveTheBitsOfTheReference) {
  EXPECT_EQ(CompareAll(GetParam(), {[](Sample& x) { RunOnHost(x.cast(), nullptr, false); }},
                       {[](Sample& x) { RunOnHost(x.cast(), nullptr, true); }}),
            "");
}

TEST_P(CudaOnHostTest, BothDirectionsAtOnceEqualEachAlone) {
  const auto both = [](Sample& rows, Sample& columns) {
    const Cast by_rows = rows.cast();
    RunOnHost(columns.cast(), &by_rows, false);
  };
  EXPECT_EQ(CompareBoth(GetParam(), both), "");
}

INSTANTIATE_TEST_SUITE_P(DTypes, CudaOnHostTest, testing::ValuesIn(kDTypes));

template <Wide kDType>
void ExpectExactScales(const Recipe& recipe) {
  for (uint32_t bits = 0; Unpack<kDType>(bits).first <= FLT_MAX; ++bits) {
    const float largest = Unpack<kDType>(bits).first;
    uint8_t scale;
    const float factor = StoreScale<kDType>(recipe, largest, &scale);
    ASSERT_EQ(scale, BlockScale(recipe, largest)) << largest;
    ASSERT_EQ(factor * ValueOfScale(scale), 1) << largest;
  }
}

TEST(CudaArithmeticTest, RoundingAProductUpGivesTheScaleOfEveryMaximum) {
  for (const Recipe& recipe : AllRecipes()) {
    ExpectExactScales<Wide::kBFloat16>(recipe);
    ExpectExactScales<Wide::kFloat16>(recipe);
  }
}

TEST(CudaArithmeticTest, ThreadsBeyond32BitsFindTheirBlocks) {
  const Region block =
      RegionOf((int64_t{3} << 32) + 1, {Wide::kBFloat16, 1LL << 33, 96}, 1, kBlock);
  EXPECT_EQ(block.row, int64_t{1} << 32);
  EXPECT_EQ(block.column, kBlock);
}

TEST(CudaArgumentsTest, UnalignedFloatScalesAreRefused) {
  Host host;
  Sample sample({Wide::kFloat32, 2, 2}, {.scaling = Scaling::kRow}, /*offset=*/1);
  EXPECT_STREQ(RunOn(host, sample.cast(), nullptr, false), "the scales are not aligned as floats");
}

}  // namespace
}  // namespace graphopt::fp8::cuda
