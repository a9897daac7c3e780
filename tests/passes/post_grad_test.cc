// Lowering, and the decompositions that follow it.
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Not;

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

TEST_F(DecomposeTest, InEagerModeItMustPay) {
  constexpr std::string_view kText =
      "graph(a: f32[1, 24], b: f32[24, 20]) { y = mm(a, b)  return y }";
  Set("profit", "estimate");
  ExpectMissed("unprofitable", kText);
  Set("decompose_matmul.assume_fusion", "true");
  ExpectOps(kText, {"unsqueeze", "mul.Tensor", "sum.dim_IntList"});
}

TEST_F(DecomposeTest, FusedSiblingsMustFitTheCache) {
  const auto outer_products = [](std::string_view second_column) {
    return fmt::format(R"(graph(g: f32[4096, 1], h: f32[4096, 1], u: f32[1, 256], v: f32[1, 256]) {{
      p = mm(g, u)
      q = mm({}, v)
      return [p, q]
    }})",
                       second_column);
  };
  Set("profit", "estimate");
  Set("assume_fusion", "true");
  ExpectOps(outer_products("h"), {"mul.Tensor", "mul.Tensor"});
  ExpectMissed("unprofitable", outer_products("g"));
}

TEST_F(DecomposeTest, FusedRowsPayOnlyIfTheyAreWholeVectors) {
  Set("profit", "estimate");
  Set("assume_fusion", "true");
  ExpectOps("graph(a: f32[512, 1], b: f32[1, 16]) { y = mm(a, b)  return y }", {"mul.Tensor"});
  ExpectMissed("unprofitable", "graph(a: f32[512, 1], b: f32[1, 18]) { y = mm(a, b)  return y }");
}

TEST_F(DecomposeTest, LeavesAutocastAlone) {
  ExpectMissed("autocast",
               "graph(a: f32[1, 4], b: f32[4, 2]) { y = mm(a, b) @autocast(bf16)  return y }");
}

TEST_F(DecomposeTest, ManySmallProductsWithLongRowsPayOnACpu) {
  Set("profit", "estimate");
  ExpectOps("graph(a: f32[256, 8, 1], b: f32[256, 1, 32]) { y = bmm(a, b)  return y }",
            {"mul.Tensor"});
  ExpectMissed("unprofitable",
               "graph(a: f32[2048, 2, 1], b: f32[2048, 1, 2]) { y = bmm(a, b)  return y }");
}

TEST_F(DecomposeTest, TheTargetSaysWhatIsTall) {
  constexpr std::string_view kText =
      "graph(a: f32[2048, 2], b: f32[2, 2]) { y = mm(a, b)  return y }";
  ExpectOps(kText, {"unsqueeze", "mul.Tensor", "sum.dim_IntList"});
  Set("target", "sm_90");
  ExpectUnchanged(kText);
}

TEST_F(DecomposeTest, AnOptionSettlesWhatASymbolLeavesOpen) {
  constexpr std::string_view kText = "graph(a: f32[n, 2], b: f32[2, 2]) { y = mm(a, b)  return y }";
  Set("decompose_matmul.if_undecided", "decline");
  ExpectUnchanged(kText);
  ExpectOps("graph(x: f32[n], a: f32[n + 1024, 2], b: f32[2, 2]) { y = mm(a, b)  return y }",
            {"unsqueeze", "mul.Tensor", "sum.dim_IntList"});
  Set("decompose_matmul.if_undecided", "apply");
  ExpectOps(kText, {"unsqueeze", "mul.Tensor", "sum.dim_IntList"});
}

TEST_F(DecomposeTest, SmallEinsumsFollowOnceLowered) {
  Set("passes", "lower,decompose_matmul");
  const Module module = Optimize(
      R"(graph(g: f32[6, 3], x: f32[6, 3, 5]) { y = einsum("bn,bnd->bd", [g, x])  return y })");
  EXPECT_THAT(OpsOf(module.graph), AllOf(Contains("sum.dim_IntList"), Not(Contains("bmm"))));
}

struct DecomposeCatTest : RewriteTest {
  DecomposeCatTest() : RewriteTest("decompose_cat") {}

  static std::string Product(std::string_view dtype, std::string_view rest, int columns = 2) {
    return fmt::format(
        "graph(a: {0}[64, 96], b: {0}[64, 32], w: {0}[128, {2}], c: {0}[{2}]) {{ x = cat([a, b], "
        "1)  {1} }}",
        dtype, rest, columns);
  }
};

TEST_F(DecomposeCatTest, EachPieceMeetsItsRowsOfTheWeight) {
  ExpectRewrite(Product("f32", "y = addmm(c, x, w, beta=3, alpha=2)  return y"),
                R"(graph(a: f32[64, 96], b: f32[64, 32], w: f32[128, 2], c: f32[2]) {
    u, v = split(w, [96, 32], 0)
    p = addmm(c, a, u, beta=3, alpha=2)
    y = addmm(p, b, v, alpha=2)
    return y
  })");
}

TEST_F(DecomposeCatTest, TakesALinearOfAnyRank) {
  Set("passes", "lower,decompose_cat");
  const Module module = Optimize(R"(graph(a: f32[n, 3, 4], b: f32[n, 3, 2], w: f32[5, 6]) {
    x = cat([a, b], -1)  y = linear(x, w)  return y })");
  EXPECT_THAT(OpsOf(module.graph), AllOf(Contains("mm"), Contains("addmm"), Not(Contains("cat"))));
}

TEST_F(DecomposeCatTest, Declines) {
  ExpectMissed("narrow-sums", Product("bf16", "y = mm(x, w)  return y"));
  ExpectMissed("copy-observable", Product("f32", "z = relu_(a)  y = mm(x, w)  return y"));
  ExpectUnchanged(Product("f32", "y = mm(x, w)  return y, x"));
  Set("profit", "estimate");
  ExpectMissed("unprofitable", Product("f32", "y = mm(x, w)  return y", 16));
}

}  // namespace
}  // namespace graphopt
