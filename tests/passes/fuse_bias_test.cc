#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

struct FuseBiasTest : RewriteTest {
  FuseBiasTest() : RewriteTest("fuse_bias") {}

  static std::string Layer(std::string_view bias, std::string_view between = "") {
    return fmt::format(
        "graph(x: f32[n, 8], w: f32[8, 4] grad, b: {}) {{ h = matmul(x, w)  {}  y = add(h, b)  "
        "return y }}",
        bias, between);
  }
};

TEST_F(FuseBiasTest, AddsTheBiasInsideTheMatmul) {
  Set("profit", "estimate");
  ExpectOps(Layer("f32[4] grad"), {"addmm"});
  ExpectOps(
      "graph(x: f32[3, 2, 8], w: f32[3, 8, 4], b: f32[3, 1, 4]) { h = bmm(x, w)  y = add(b, h)  "
      "return y }",
      {"baddbmm"});
}

TEST_F(FuseBiasTest, LeavesABiasThatWidensOrPromotes) {
  ExpectUnchanged(Layer("f32[2, 1, 4]"));
  ExpectUnchanged(Layer("f64[4]"));
}

TEST_F(FuseBiasTest, LeavesAMatmulWhoseOperandIsWrittenInBetween) {
  ExpectMissed("operand-written", Layer("f32[4]", "z = zero_(x)"));
}

TEST_F(FuseBiasTest, LeavesItToACodeGenerator) {
  Set("assume_fusion", "true");
  ExpectUnchanged(Layer("f32[4]"));
}

}  // namespace
}  // namespace graphopt
