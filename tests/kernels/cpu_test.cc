// Holds each instruction set that this machine runs to the reference, bit for bit.
#include <gmock/gmock.h>

#include "graphopt/casts.h"
#include "kernels/cpu/tiling.h"
#include "tests/kernels/cases.h"

namespace graphopt::fp8 {
namespace {

using testing::HasSubstr;

// Each set of kernels as it runs on small matrices, and as it does on large ones.
std::vector<Executor> Executors() {
  std::vector<Executor> executors;
  for (const Kernels& kernels : SupportedKernels()) {
    executors.push_back({&kernels});
    executors.push_back({&kernels, 3, /*min_streamed_bytes=*/0, /*min_elements_per_thread=*/30000});
  }
  return executors;
}

struct CastTest : testing::TestWithParam<Wide> {
  void SetUp() override {
    if (SupportedKernels().empty()) GTEST_SKIP() << "only the reference runs on this machine";
  }
};

TEST_P(CastTest, KernelsGiveTheBitsOfTheReference) {
  std::vector<Caster> forward, backward;
  for (const Executor& executor : Executors()) {
    forward.push_back([=](Sample& sample) { executor.Quantize(std::array{sample.cast()}); });
    backward.push_back([=](Sample& sample) { executor.Dequantize(sample.cast()); });
  }
  EXPECT_EQ(CompareAll(GetParam(), forward, backward), "");
}

TEST_P(CastTest, BothDirectionsAtOnceEqualEachAlone) {
  for (const Executor& executor : Executors()) {
    const auto both = [&](Sample& rows, Sample& columns) {
      executor.Quantize(std::array{columns.cast(), rows.cast()});
    };
    EXPECT_EQ(CompareBoth(GetParam(), both), "") << executor.kernels->name;
  }
  const auto in_public = [](Sample& rows, Sample& columns) {
    EXPECT_TRUE(QuantizeBoth(rows.wide.data(), rows.layout, rows.recipe,
                             {rows.codes.data(), rows.scales.data()},
                             {columns.codes.data(), columns.scales.data()})
                    .ok());
  };
  EXPECT_EQ(CompareBoth(GetParam(), in_public), "");
}

INSTANTIATE_TEST_SUITE_P(DTypes, CastTest, testing::ValuesIn(kDTypes));

TEST(CastsTest, RoundTripThroughThePublicFunctions) {
  const std::vector<float> x = {1, -448, 0.5, 3, 896, 6};
  std::vector<uint8_t> codes(6), scales(2);
  std::vector<float> restored(6);
  const Layout layout{Wide::kFloat32, 2, 3};
  ASSERT_EQ(ScaleBytes(layout, {}), 2);
  ASSERT_TRUE(Quantize(x.data(), layout, {}, {codes.data(), scales.data()}).ok());
  EXPECT_THAT(scales, testing::ElementsAre(127, 128));
  EXPECT_THAT(codes, testing::ElementsAre(0x38, 0xFE, 0x30, 0x3C, 0x7E, 0x44));
  ASSERT_TRUE(Dequantize(codes.data(), scales.data(), {}, restored.data(), layout).ok());
  EXPECT_EQ(restored, x);
}

TEST(CastsTest, BadArgumentsAreNamed) {
  float x[4] = {};
  uint8_t codes[4], scales[8];
  const Layout layout{Wide::kFloat32, 2, 2};
  const Output output{codes, scales};
  const auto message = [](const absl::Status& status) { return std::string(status.message()); };
  EXPECT_THAT(message(Quantize(x, {Wide::kFloat32, -1, 2}, {}, output)), HasSubstr("negative"));
  EXPECT_THAT(message(Quantize(x, {Wide::kFloat32, INT64_MAX, 4}, {}, output)), HasSubstr("2^52"));
  EXPECT_THAT(message(Quantize(nullptr, layout, {}, output)), HasSubstr("null"));
  EXPECT_THAT(message(Quantize(x, layout, {}, {codes})), HasSubstr("the scales are null"));
  EXPECT_THAT(message(Quantize(x, layout, {}, output, 0)), HasSubstr("one thread"));
  EXPECT_THAT(message(Quantize(x, layout, {.scaling = Scaling::kRow, .swizzled = true}, output)),
              HasSubstr("only MXFP8"));
  EXPECT_THAT(message(QuantizeBoth(x, layout, {.scaling = Scaling::kRow}, output, output)),
              HasSubstr("two directions"));
  EXPECT_EQ(message(Dequantize(codes, scales, {}, x, {Wide::kFloat32, 2, 2, 1, 1})),
            "dequantize: the result's rows overlap or interleave");
}

}  // namespace
}  // namespace graphopt::fp8
