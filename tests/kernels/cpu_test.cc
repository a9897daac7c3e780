// Holds each instruction set that this machine runs to the reference, bit for bit.
#include <gmock/gmock.h>

#include <thread>

#include "graphopt/casts.h"
#include "kernels/cpu/tiling.h"
#include "tests/kernels/cases.h"

namespace graphopt::fp8 {
namespace {

using testing::HasSubstr;

void RunAtOnce(int parts, const std::function<void(int)>& part) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < parts; ++i) threads.emplace_back(part, i);
}

// Each set of kernels as it runs on small matrices, and as it does on large ones.
std::vector<Executor> Executors() {
  std::vector<Executor> executors;
  for (const Kernels& kernels : SupportedKernels()) {
    executors.push_back({&kernels});
    executors.push_back(
        {&kernels, {3, RunAtOnce}, /*min_streamed_bytes=*/0, /*min_elements_per_thread=*/30000});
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

// A row for each mantissa of the largest element. The others are those next to a tie between codes.
Sample NearTies(Wide dtype, const Recipe& recipe, int exponent) {
  const int mantissas = dtype == Wide::kBFloat16 ? 128 : 1024;
  const Limits limits = LimitsOf(recipe);
  const Minifloat format = MinifloatOf(recipe.format);
  Sample sample({dtype, mantissas, 1 + 3 * limits.max_code}, recipe);
  sample.Fill([&](int64_t row, int64_t column) {
    const auto bits_of = [&](double x) {
      uint32_t bits = 0;
      StoreWide(dtype, &bits, 0, static_cast<float>(x));
      return bits;
    };
    const double largest = std::ldexp(1 + static_cast<double>(row) / mantissas, exponent);
    if (column == 0) return bits_of(largest);
    const uint32_t code = (column - 1) / 3;
    const double tie = (format.Decode(code) + format.Decode(code + 1)) / 2;
    return std::max(bits_of(tie * largest / limits.max), 1U) - 1 +
           static_cast<uint32_t>(column % 3);
  });
  return sample;
}

TEST_P(CastTest, QuotientsNearTiesAreRoundedAsDivisionRoundsThem) {
  std::vector<Caster> casters;
  for (const Kernels& kernels : SupportedKernels())
    casters.push_back(
        [&](Sample& sample) { Executor{&kernels}.Quantize(std::array{sample.cast()}); });
  const std::vector<int> exponents =
      GetParam() == Wide::kFloat16 ? std::vector{-14, 15} : std::vector{-118, -110, 72, 127};
  for (const Recipe& recipe : AllRecipes()) {
    if (recipe.scaling != Scaling::kRow) continue;
    for (const int exponent : exponents)
      EXPECT_EQ(Compare(NearTies(GetParam(), recipe, exponent), reference::Quantize, casters), "");
  }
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

TEST(CastsTest, ThePublicFunctionsGiveTheSameBitsOnSeveralThreads) {
  Sample alone({Wide::kBFloat16, 2100, 2048}, {Format::kE4M3, Scaling::kTensor});
  alone.Fill([](int64_t row, int64_t column) { return row * 7 + column; });
  Sample shared = alone;
  for (const auto& [sample, threads] : {std::pair{&alone, 1}, std::pair{&shared, 2}}) {
    const auto [x, layout, recipe, codes, scales] = sample->cast();
    ASSERT_TRUE(Quantize(x, layout, recipe, {codes, scales}, threads).ok());
    ASSERT_TRUE(Dequantize(codes, scales, recipe, x, layout, threads).ok());
  }
  EXPECT_EQ(shared.Difference(alone), "");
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
