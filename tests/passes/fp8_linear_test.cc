#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::Contains;
using testing::Not;

struct Fp8LinearTest : RewriteTest {
  Fp8LinearTest() : RewriteTest("fp8_linear,cleanup") {
    Set("fp8_linear.size_in_mb", "0");
    Set("target", "sm_90");
  }

  static std::string Linear(std::string_view x, std::string_view w, std::string_view mode = "") {
    return fmt::format("graph(x: {}, w: {}) {{ y = linear(x, w) {}  return y }}", x, w, mode);
  }
};

TEST_F(Fp8LinearTest, CastsBothFactorsAndFusesTheBias) {
  ExpectRewrite(R"(
    graph(x: bf16[n, 32], w: bf16[48, 32], b: bf16[48]) {
      y = linear(x, w, b)
      return y
    })",
                R"(
    graph(x: bf16[n, 32], w: bf16[48, 32], b: bf16[48]) {
      xq, xs = torch.ops.graphopt.quantize.default(x, "e4m3fn")
      wq, ws = torch.ops.graphopt.quantize.default(w, "e4m3fn")
      wt = permute(wq, [1, 0])
      st = reshape(ws, [1, 48])
      y = aten._scaled_mm.default(xq, wt, xs, st, b, None, torch.bfloat16)
      return y
    })");
}

TEST_F(Fp8LinearTest, AddsOtherBiasesAfterwards) {
  ExpectOps("graph(x: f32[4, 32], w: f32[16, 32], b: f32[16]) { y = linear(x, w, b)  return y }",
            {"graphopt.quantize", "graphopt.quantize", "permute", "reshape", "_scaled_mm",
             "_to_copy", "add.Tensor"});
}

TEST_F(Fp8LinearTest, TakesAnyRankStridesAndAutocast) {
  for (const char* fuses : {"false", "true"}) {
    Set("assume_fusion", fuses);
    for (const std::string& graph :
         {Linear("f16[32]", "f16[16, 32]"), Linear("bf16[2, n, 32]", "bf16[16, 32]{1, 16}"),
          Linear("f32[4, 32]{1, 4}", "f32[16, 32]", "@autocast(bf16)")}) {
      EXPECT_THAT(OpsOf(Optimize(graph).graph), Contains("_scaled_mm"));
    }
  }
}

TEST_F(Fp8LinearTest, CastsInAtenOnAGpu) {
  const auto ops = OpsOf(Optimize(Linear("bf16[4, 32] on cuda:0", "bf16[16, 32] on cuda:0")).graph);
  EXPECT_THAT(ops, Contains("_scaled_mm"));
  EXPECT_THAT(ops, Not(Contains("graphopt.quantize")));
}

TEST_F(Fp8LinearTest, LinearsOfOneInputShareItsCast) {
  const Module module = Optimize(R"(graph(x: bf16[4, 32], v: bf16[16, 32], w: bf16[48, 32]) {
    a = linear(x, v)  b = linear(x, w)  return a, b })");
  EXPECT_EQ(std::ranges::count(OpsOf(module.graph), "graphopt.quantize"), 3);
}

TEST_F(Fp8LinearTest, DeclinesWhatItCannotMultiply) {
  ExpectMissed("unaligned", Linear("bf16[4, 40]", "bf16[16, 40]"));
  ExpectMissed("unaligned", Linear("bf16[4, 32]", "bf16[n, 32]"));
  ExpectMissed("needs-gradient", Linear("bf16[4, 32]", "bf16[16, 32] grad"));
  ExpectUnchanged(Linear("f64[4, 32]", "f64[16, 32]"));
  Set("target", "sm_80");
  ExpectMissed("target-lacks", Linear("bf16[4, 32]", "bf16[16, 32]"));
}

TEST_F(Fp8LinearTest, OnAGpuTheCastsLaunchesMustPayUnlessTheyAreFused) {
  Set("profit", "estimate");
  const std::string graph = Linear("bf16[1024, 16] on cuda:0", "bf16[16, 16] on cuda:0");
  ExpectMissed("unprofitable", graph);
  Set("assume_fusion", "true");
  EXPECT_THAT(OpsOf(Optimize(graph).graph), Contains("_scaled_mm"));
}

TEST_F(Fp8LinearTest, DeclinesWhatWouldNotPay) {
  Set("profit", "estimate");
  ExpectMissed("unprofitable", Linear("bf16[4, 32]", "bf16[16, 32]"));
  EXPECT_THAT(OpsOf(Optimize(Linear("bf16[1024, 16]", "bf16[16, 16]")).graph),
              Contains("_scaled_mm"));
  Set("fp8_linear.size_in_mb", "1");
  ExpectMissed("too-small", Linear("bf16[1024, 16]", "bf16[16, 16]"));
}

}  // namespace
}  // namespace graphopt
