// The passes that change what a training program saves.
#include <gtest/gtest-spi.h>

#include "analysis/liveness.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::Contains;
using testing::HasSubstr;

struct SavedTest : RewriteTest {
  using RewriteTest::RewriteTest;

  // The forward saves `h`; the backward gets it with `dy`, and computes `dx`.
  static std::string Pair(std::string_view forward, std::string_view backward,
                          std::string_view type = "bf16[4, 256]") {
    return fmt::format(R"(graphopt 1 post_grad
      forward(x: {2}) {{ {0}  return y }}
      backward(h: {2}, dy: {2}) {{ {1}  return dx }}
      saved h -> h  tangents(dy))",
                       forward, backward, type);
  }

  static std::vector<std::string> SavedTypes(const Module& module) {
    std::vector<std::string> types;
    for (size_t i = 0; i < module.backward->saved.size(); ++i)
      types.push_back(ToString(module.graph.type(module.saved_value(i))));
    return types;
  }

  static constexpr std::string_view kForward = "h = mul(x, 3)  y = sin(h)";
  static constexpr std::string_view kProduct = "dx = mul(dy, h)";
  using Names = std::vector<std::string>;
};

struct RecomputeTest : SavedTest {
  RecomputeTest() : SavedTest("recompute_saved") {}

  static std::string TwoSaved(std::string_view forward, std::string_view b = "f32[4, 8]") {
    return fmt::format(R"(graphopt 1 post_grad
      forward(x: f32[4, 8], w: f32[8, 8]) {{ h = mm(x, w)  {0}  y = mm(h, w)  return y }}
      backward(a: f32[4, 8], b: {1}, dy: f32[4, 8]) {{ s = sum(b)  g = mul(dy, a)  dx = mul(g, s)  return dx, None }}
      saved a -> a  saved b -> b  tangents(dy))",
                       forward, b);
  }
};

TEST_F(RecomputeTest, SavesWhatBothValuesComeFrom) {
  const Module module = Optimize(TwoSaved("a = sin(h)  b = cos(h)"));
  ASSERT_EQ(module.backward->saved.size(), 1);
  EXPECT_EQ(module.saved_value(0), ValueNamed(module.graph, "h"));
}

TEST_F(RecomputeTest, SavesAStorageOnceForAllItsViews) {
  const Module module =
      Optimize(TwoSaved("a = mm(h, w)  b = permute(a, [1, 0])", "f32[8, 4]{1, 8}"));
  EXPECT_EQ(SavedTypes(module), Names{"f32[4, 8]"});
}

TEST_F(RecomputeTest, SavesAValueOnceUnderTwoNames) {
  const Module module = Optimize(R"(graphopt 1 post_grad
    forward(x: f32[4]) { h = cumsum(x, 0)  y = exp(h)  return y }
    backward(a: f32[4], b: f32[4], dy: f32[4]) { g = mul(dy, a)  dx = mul(g, b)  return dx }
    saved h -> a  saved h -> b  tangents(dy))");
  EXPECT_EQ(SavedTypes(module), Names{"f32[4]"});
}

TEST_F(RecomputeTest, SavesTheNarrowSideOfACast) {
  EXPECT_EQ(SavedTypes(Optimize(Pair("n = _to_copy(x, dtype=torch.bfloat16)  c = cumsum(n, 0)  h = "
                                     "_to_copy(c, dtype=torch.float32)  y = sin(h)",
                                     kProduct, "f32[4, 8]"))),
            Names{"bf16[4, 8]"});
}

TEST_F(RecomputeTest, RepeatsNothingThatSavesNothing) {
  ExpectUnchanged(TwoSaved("a = sin(h)  p = mm(h, w)  b = permute(p, [1, 0])", "f32[8, 4]{1, 8}"));
  ExpectUnchanged(TwoSaved("a = sin(h)  b = rand_like(h)"));
}

TEST_F(RecomputeTest, SavesNothingThatMayBeWrittenBeforeTheBackward) {
  ExpectUnchanged(TwoSaved("a = sin(x)  b = cos(x)"));
  ExpectUnchanged(TwoSaved("a = sin(h)  b = cos(h)  r = relu_(h)"));
}

TEST_F(RecomputeTest, LeavesSmallTensorsIfAskedTo) {
  Set("profit", "estimate");
  Set("recompute_saved.size_in_mb", "1");
  ExpectUnchanged(TwoSaved("a = sin(h)  b = cos(h)"));
}

struct PackMasksTest : SavedTest {
  PackMasksTest() : SavedTest("pack_masks") {}

  static std::string Masked(std::string_view shape, std::string_view more = "") {
    return fmt::format(R"(graphopt 1 post_grad
      forward(x: f32[{0}]) {{ m = gt(x, 0)  {1}  y = mul(x, m)  return y }}
      backward(m: bool[{0}], dy: f32[{0}]) {{ dx = mul(dy, m)  return dx }}
      saved m -> m  tangents(dy))",
                       shape, more);
  }
};

TEST_F(PackMasksTest, PacksAnAxisThatDividesOrElsePadsTheLongest) {
  EXPECT_EQ(SavedTypes(Optimize(Masked("n, 64"))), Names{"u8[n, 8]"});
  EXPECT_EQ(SavedTypes(Optimize(Masked("16, n"))), Names{"u8[2, n]"});
  EXPECT_EQ(SavedTypes(Optimize(Masked("21, 3"))), Names{"u8[3, 3]"});
}

TEST_F(PackMasksTest, Declines) {
  ExpectMissed("not-provable", Masked("n"));
  ExpectMissed("written", Masked("16", "w = logical_not_(m)"));
  Set("profit", "estimate");
  Set("pack_masks.size_in_mb", "1");
  ExpectMissed("too-small", Masked("16"));
}

struct QuantizeTest : SavedTest {
  QuantizeTest() : SavedTest("activation_quantization,remove_dead_code") {
    Set("activation_quantization.size_in_mb", "0");
    Set("profit", "estimate");
  }
};

TEST_F(QuantizeTest, SavesScaledE4M3ByDefault) {
  const Module module = Optimize(Pair(kForward, kProduct));
  EXPECT_EQ(SavedTypes(module), (Names{"e4m3fn[4, 256]", "f32[4, 1]"}));
  EXPECT_EQ(SavedBytes(module), 4 * 256 + 4 * 4);
  EXPECT_EQ(module.numerics, Numerics::kLossy);
}

TEST_F(QuantizeTest, TakesAFormatAndScalingAsOptions) {
  Set("activation_quantization.use_scaling", "false");
  EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct))), Names{"e4m3fn[4, 256]"});
  Set("activation_quantization.format", "e5m2");
  EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct))), Names{"e5m2[4, 256]"});
}

TEST_F(QuantizeTest, TakesOnlyTheListedDTypes) {
  Set("activation_quantization.dtypes", "float32, float16");
  EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct))), Names{"bf16[4, 256]"});
  EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct, "f16[4, 256]")))[0], "e4m3fn[4, 256]");
  Set("activation_quantization.dtypes", "int64");
  EXPECT_NONFATAL_FAILURE(Rewrite(Pair(kForward, kProduct)), "are quantized, not int64");
}

TEST_F(QuantizeTest, ShortRowsShareAScale) {
  const std::string text = Pair(kForward, kProduct, "f32[3, 16, 8]");
  EXPECT_EQ(SavedTypes(Optimize(text)), (Names{"e4m3fn[3, 16, 8]", "f32[3, 1]"}));
  Set("activation_quantization.use_kernels", "false");
  EXPECT_EQ(SavedTypes(Optimize(text)), (Names{"e4m3fn[3, 16, 8]", "f32[3, 1, 1]"}));
}

TEST_F(QuantizeTest, CastsWithOurKernelsWhereThereAreSome) {
  const auto uses_kernels = [&](std::string_view type) {
    const Module module = Optimize(Pair(kForward, kProduct, type));
    EXPECT_EQ(SavedTypes(module).size(), 2);
    return std::ranges::count(OpsOf(module.graph), "graphopt.quantize") == 1 &&
           std::ranges::count(OpsOf(module.backward->graph), "graphopt.dequantize") == 1;
  };
  EXPECT_TRUE(uses_kernels("bf16[4, 256]"));
  EXPECT_FALSE(uses_kernels("bf16[4, 256] on cuda:0"));
  Set("activation_quantization.format", "e4m3fnuz");
  EXPECT_FALSE(uses_kernels("bf16[4, 256]"));
}

TEST_F(QuantizeTest, StoresSeveralViewsOfOneTensorOnce) {
  const Module module = Optimize(R"(graphopt 1 post_grad
    forward(x: bf16[2, 2, 128]) { h = mul(x, 3)  a = view(h, [4, 128])  b = permute(a, [1, 0])  y = exp(a)  return y }
    backward(a: bf16[4, 128], b: bf16[128, 4]{1, 128}, dy: bf16[4, 128]) {
      g = mm(dy, b)  r = mm(g, a)  dx = view(r, [2, 2, 128])  return dx }
    saved a -> a  saved b -> b  tangents(dy))");
  EXPECT_EQ(SavedTypes(module), (Names{"e4m3fn[2, 2, 128]", "f32[2, 2, 1]"}));
}

TEST_F(QuantizeTest, SparesWhatTheBackwardNeedsExact) {
  ExpectMissed("needs-precision", Pair(kForward, "dx = div(dy, h)"));
  ExpectMissed("needs-precision",
               Pair(kForward, "s = mul(h, 2)  r = reciprocal(s)  dx = mul(dy, r)"));
  ExpectMissed("needs-precision", Pair(kForward, "won = eq(h, 1)  dx = mul(dy, won)"));
  ExpectMissed("statistic", Pair(kForward, kProduct, "bf16[64, 1]"));
  AllowUnchecked();
  ExpectMissed("unknown-use", Pair(kForward, "dx: bf16[4, 256] = lib.f(dy, h) @pure"));
}

TEST_F(QuantizeTest, WhatHappensToAGradientLaterDoesNotMatter) {
  AllowUnchecked();
  EXPECT_EQ(
      SavedTypes(Optimize(Pair(kForward, "g = mul(dy, h)  dx: bf16[4, 256] = lib.f(g) @pure")))
          .size(),
      2);
}

TEST_F(QuantizeTest, SparesWhatIsSmallOrWritten) {
  ExpectMissed("written", Pair("h = mul(x, 3)  w = relu_(h)  y = sin(h)", kProduct));
  Set("activation_quantization.size_in_mb", "0.01");
  ExpectMissed("too-small", Pair(kForward, kProduct));
}

TEST_F(QuantizeTest, SparesWhatStaysAliveAnywayUnlessProfitIsIgnored) {
  for (const char* forward : {"h = alias(x)  y = sin(h)", "h = sin(x)  y = alias(h)"}) {
    Set("profit", "estimate");
    ExpectMissed("frees-nothing", Pair(forward, kProduct));
    Set("profit", "always");
    EXPECT_EQ(SavedTypes(Optimize(Pair(forward, kProduct))).front(), "e4m3fn[4, 256]");
  }
}

TEST_F(QuantizeTest, InfinitiesComeBackAndSpoilNoNeighbour) {
  // A sigmoid is finite at either infinity, so a NaN or a clipped value in its place would show.
  const std::string text =
      Pair(R"(c: f32[4] = attribute "c" [inf, -inf, 0.5, -0.25]  h = clone(c)  y = sigmoid(h))",
           "s = sigmoid(h)  dx = mul(dy, s)", "f32[4]");
  for (const char* format : {"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"}) {
    for (const char* scaling : {"true", "false"}) {
      Set("activation_quantization.format", format);
      Set("activation_quantization.use_scaling", scaling);
      EXPECT_THAT(SavedTypes(Optimize(text)).front(), HasSubstr(format));
    }
  }
}

TEST_F(QuantizeTest, SaysSoIfThereIsNoBackward) {
  ExpectMissed("no-backward", "graphopt 1 post_grad graph(x: f32[4]) { y = exp(x)  return y }");
}

TEST_F(QuantizeTest, ScalesByTensorOrByBlock) {
  for (const bool uses_kernels : {true, false}) {
    Set("activation_quantization.use_kernels", uses_kernels ? "true" : "false");
    Set("activation_quantization.scaling", "tensor");
    Set("activation_quantization.format", "e4m3fn");
    EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct))),
              (Names{"e4m3fn[4, 256]", uses_kernels ? "f32[]" : "f32[1, 1]"}));
    Set("activation_quantization.format", "mxfp8_e5m2");
    EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct, "f32[n, 40]"))),
              (Names{"e5m2[n, 40]", uses_kernels ? "e8m0fnu[n, 2]" : "u8[n, 2, 1]"}));
  }
}

TEST_F(QuantizeTest, JudgesAFunctionOfOneValueAsAWhole) {
  const char* sigmoid = "n = neg(h)  e = exp(n)  d = add(e, 1)  s = reciprocal(d)  dx = mul(dy, s)";
  EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, sigmoid))).front(), "e4m3fn[4, 256]");
  ExpectMissed("needs-precision", Pair(kForward, "n = neg(h)  e = exp(n)  dx = mul(dy, e)"));
  ExpectMissed("needs-precision", Pair(kForward, "d = add(h, -100)  dx = mul(dy, d)"));
}

TEST_F(QuantizeTest, SavesACosineInPlaceOfItsAngleIfNothingElseReadsThat) {
  const Module module =
      Optimize(Pair("h = mul(x, 300)  y = sin(h)", "c = cos(h)  dx = mul(dy, c)"));
  EXPECT_THAT(OpsOf(module.graph), Contains("cos"));
  EXPECT_EQ(SavedTypes(module).front(), "e4m3fn[4, 256]");
  ExpectMissed("needs-precision", Pair(kForward, "c = cos(h)  g = mul(dy, c)  dx = mul(g, h)"));
}

TEST_F(QuantizeTest, QuantizesAfterTheLastUseAndRestoresBeforeTheFirst) {
  const Module module = Optimize(
      Pair("h = mul(x, 3)  s = sin(h)  t = add(s, h)  y = exp(t)", "g = neg(dy)  dx = mul(g, h)"));
  const Names forward = OpsOf(module.graph);
  EXPECT_EQ(Names(forward.begin(), forward.begin() + 4),
            (Names{"mul.Tensor", "sin", "add.Tensor", "graphopt.quantize"}));
  EXPECT_EQ(forward.back(), "exp");
  EXPECT_EQ(OpsOf(module.backward->graph).front(), "neg");
}

TEST_F(QuantizeTest, AnOptionSettlesASymbolicSize) {
  Set("activation_quantization.size_in_mb", "0.01");
  Set("activation_quantization.if_undecided", "decline");
  ExpectMissed("size-undecided", Pair(kForward, kProduct, "bf16[n, 256]"));
  Set("activation_quantization.if_undecided", "apply");
  EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct, "bf16[n, 256]"))).front(),
            "e4m3fn[n, 256]");
}

TEST_F(QuantizeTest, SparesWhatNoIncludedModuleOwns) {
  Set("activation_quantization.include", "encoder");
  ExpectMissed("excluded", Pair(kForward, kProduct));
}

}  // namespace
}  // namespace graphopt
