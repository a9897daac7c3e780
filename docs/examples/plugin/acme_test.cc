#include <graphopt/testing.h>

struct AcmeTest : graphopt::PassTest {
  AcmeTest() : PassTest("fold_scale,batch,cleanup") { LoadPlugin(ACME_PLUGIN); }
};

TEST_F(AcmeTest, FoldsAScaleIntoTheWeight) {
  ExpectRewrite(R"(graph(x: f32[n, 8], w: f32[4, 8]) {
    scaled = mul(x, 0.5)
    y = linear(scaled, w)
    return y
  })",
                R"(graph(x: f32[n, 8], w: f32[4, 8]) {
    scaled = mul(w, 0.5)
    y = linear(x, scaled)
    return y
  })");
}

TEST_F(AcmeTest, LeavesAHalfWeightAlone) {
  ExpectMissed("narrow-weight", R"(graph(x: f16[n, 8], w: f16[4, 8]) {
    scaled = mul(x, 0.5)
    y = linear(scaled, w)
    return y
  })");
}

// The rule has no such check. The rewriter has.
TEST_F(AcmeTest, KeepsAScaleWhoseOperandIsThenWritten) {
  ExpectMissed("operand-written", R"(graph(x: f32[n, 8], w: f32[4, 8]) {
    scaled = mul(x, 0.5)
    cleared = relu_(x)
    y = linear(scaled, w)
    return y
  })");
}

TEST_F(AcmeTest, BatchesSnakes) {
  ExpectRewrite(R"(graph(u: f32[8], v: f32[8]) {
    p = acme.snake(u, 2.0)
    q = acme.snake(v, a=2.0)
    both = stack([p, q], 0)
    y = sum(both)
    return y
  })",
                R"(graph(u: f32[8], v: f32[8]) {
    both = stack([u, v], 0)
    snakes = acme.snake(both, 2.0)
    y = sum(snakes)
    return y
  })");
}
