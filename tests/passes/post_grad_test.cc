// Lowering, and the passes that follow it.
#include "analysis/saved_bytes.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::HasSubstr;

struct LowerTest : RewriteTest {
  LowerTest() : RewriteTest("lower") {}
};

TEST_F(LowerTest, BreaksUpComposites) {
  ExpectOps(R"(graph(x: f32[n, 5, 4], w: f32[6, 4], b: f32[6]) {
    h = torch.nn.functional.linear(x, w, b)
    normed = torch.nn.functional.layer_norm(h, (6))
    y = .softmax(normed, -1)
    return y
  })",
            {"reshape", "permute", "addmm", "reshape", "native_layer_norm", "_softmax"});
}

TEST_F(LowerTest, LeavesWritesAndUnknownOpsAndEndsTheStage) {
  AllowUnchecked();
  constexpr std::string_view kText =
      "graph(x: f32[4]) { w = relu_(x)  y = lib.f(w, k=1)  return y }";
  ExpectUnchanged(kText);
  EXPECT_EQ(Optimize(kText).stage, Stage::kPostGrad);
}

struct DecomposeTest : RewriteTest {
  DecomposeTest() : RewriteTest("decompose_matmul") {}
};

TEST_F(DecomposeTest, VectorProductBecomesMultiplyAndSum) {
  ExpectRewrite("graph(a: f32[1, 24], b: f32[24, 20]) { y = mm(a, b)  return y }",
                "graph(a: f32[1, 24], b: f32[24, 20]) { r = unsqueeze(a, 2)  p = mul(r, b)  y = "
                "sum(p, [1])  return y }");
}

TEST_F(DecomposeTest, TallProductsFollowTheThresholds) {
  constexpr std::string_view kText =
      "graph(a: f32[64, 2, 3], b: f32[64, 3, 40]) { y = bmm(a, b)  return y }";
  ExpectUnchanged(kText);
  Set("decompose_matmul.min_rows", "64");
  ExpectOps(kText, {"unsqueeze", "unsqueeze", "mul.Tensor", "sum.dim_IntList"});
  Set("decompose_matmul.max_small_size", "2");
  ExpectUnchanged(kText);
}

TEST_F(DecomposeTest, KeepsCoefficientsAndIgnoresABiasTimesZero) {
  constexpr std::string_view kText =
      "graph(c: f32[20], a: f32[1, 24], b: f32[24, 20]) {{ y = addmm(c, a, b, {})  return y }}";
  ExpectOps(fmt::format(kText, "beta=0.25, alpha=-2.0"),
            {"unsqueeze", "mul.Tensor", "sum.dim_IntList", "mul.Tensor", "add.Tensor"});
  ExpectOps(fmt::format(kText, "beta=0"), {"unsqueeze", "mul.Tensor", "sum.dim_IntList"});
  ExpectMissed("zero-coefficient", fmt::format(kText, "alpha=0"));
}

TEST_F(DecomposeTest, HalfPrecisionAccumulatesInFloat32AndIntegersStayNarrow) {
  ExpectOps(R"(graph() {
    a: f16[1, 2] = attribute "a" [256.0, 256.0]
    b: f16[2, 1] = attribute "b" [512.0, -511.0]
    y = mm(a, b)
    return y
  })",
            {"_to_copy", "unsqueeze", "mul.Tensor", "sum.dim_IntList", "_to_copy"});
  ExpectOps("graph(a: i32[1, 3], b: i32[3, 2]) { y = mm(a, b)  return y }",
            {"unsqueeze", "mul.Tensor", "sum.dim_IntList"});
}

TEST_F(DecomposeTest, OnStockKernelsItMustPay) {
  constexpr std::string_view kText =
      "graph(a: f32[1, 24], b: f32[24, 20]) { y = mm(a, b)  return y }";
  Set("profit", "estimate");
  ExpectMissed("unprofitable", kText);
  Set("decompose_matmul.assume_fusion", "true");
  ExpectOps(kText, {"unsqueeze", "mul.Tensor", "sum.dim_IntList"});
}

TEST_F(DecomposeTest, LeavesAutocastAlone) {
  ExpectMissed("autocast",
               "graph(a: f32[1, 4], b: f32[4, 2]) { y = mm(a, b) @autocast(bf16)  return y }");
}

struct QuantizeTest : RewriteTest {
  QuantizeTest() : RewriteTest("activation_quantization,remove_dead_code") {
    Set("activation_quantization.size_in_mb", "0");
    Set("profit", "estimate");
  }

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
  EXPECT_THROW(Optimize(Pair(kForward, kProduct)), Invalid);
}

TEST_F(QuantizeTest, ShortRowsShareAScale) {
  EXPECT_EQ(SavedTypes(Optimize(Pair(kForward, kProduct, "f32[3, 16, 8]"))),
            (Names{"e4m3fn[3, 16, 8]", "f32[3, 1, 1]"}));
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
  ExpectMissed("needs-precision", Pair(kForward, "dx: bf16[4, 256] = lib.f(dy, h) @pure"));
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
  for (const char* format : {"e4m3fn", "e5m2"}) {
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

}  // namespace
}  // namespace graphopt
