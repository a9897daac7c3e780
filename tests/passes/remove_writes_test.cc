#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

struct RemoveWritesTest : RewriteTest {
  RemoveWritesTest() : RewriteTest("remove_writes") {}
};

TEST_F(RemoveWritesTest, AWriteToAFreshTensorMakesANewOne) {
  ExpectRewrite("graph(x: f32[n] grad) { h = exp(x) a = add_(h, x) y = relu_(a) return y }",
                "graph(x: f32[n] grad) { h = exp(x) a = add(h, x) y = relu(a) return y }");
  ExpectRewrite("graph(x: f32[4] grad) { h = zeros([4]) w = add_(h, x) y = neg(h) return y }",
                "graph(x: f32[4] grad) { h = zeros([4]) w = add(h, x) y = neg(w) return y }");
}

TEST_F(RemoveWritesTest, TakesARunOfWritesThroughAnyOfATensorsNames) {
  ExpectRewrite(
      "graph(x: f32[4]) { h = exp(x) a = add_(h, x) b = mul_(a, h) c = sub_(h, x) return h, a, b }",
      "graph(x: f32[4]) { h = exp(x) a = add(h, x) b = mul(a, a) c = sub(b, x) return c, c, c }");
  ExpectRewrite(
      "graph(x: f32[4]) { h = exp(x) a = add_(h, x) b = neg_(h) r = sin(a) c = neg_(h) return r, a "
      "}",
      "graph(x: f32[4]) { h = exp(x) a = add(h, x) b = neg(a) r = sin(b) c = neg_(b) return r, b "
      "}");
}

TEST_F(RemoveWritesTest, KeepsAWriteThatSomethingSees) {
  ExpectUnchanged("graph(x: f32[4]) { y = relu_(x) return y }");
  ExpectUnchanged("graph(x: f32[4]) { h = exp(x) v = alias(h) y = neg_(h) return v, y }");
  ExpectUnchanged("graph(x: f32[4]) { h = exp(x) v = slice(h, 0, 0, 2) y = neg_(v) return h }");
  ExpectUnchanged("graph(x: f16[4], u: f32[4]) { h = exp(x) y = add_(h, u) return y }");
}

TEST_F(RemoveWritesTest, KeepsAMakerThatDrawsOrMayRaise) {
  for (const std::string maker : {"randn([2, 4])", "embedding(t, i)"}) {
    ExpectUnchanged("graph(a: f32[4], t: f32[5, 4], i: i64[2]) { out = " + maker +
                    " p = select(out, 0, 0) v = copy_(p, a) q = select(out, 0, 1) w = copy_(q, a) "
                    "return out }");
  }
}

TEST_F(RemoveWritesTest, KeepsALargeWriteThatNoBatchCouldUse) {
  Set("profit", "estimate");
  ExpectUnchanged("graph(x: f32[512, 512]) { h = neg(x) y = relu_(h) return y }");
}

TEST_F(RemoveWritesTest, AFilledBufferIsAStack) {
  ExpectRewrite(
      R"(graph(a: f32[n] grad, b: f32[n] grad) {
    out = new_zeros(a, [size(n), 2])
    second = select(out, 1, -1)  w = copy_(second, b)
    first = select(out, 1, 0)  v = copy_(first, a)
    y = tanh(out)
    return y
  })",
      "graph(a: f32[n] grad, b: f32[n] grad) { out = stack([a, b], 1) y = tanh(out) return y }");
}

TEST_F(RemoveWritesTest, KeepsABufferWhosePartChangesOrRepeats) {
  const auto filled = [](const char* between, int second) {
    return fmt::format(R"(graph(a: f32[4], b: f32[4]) {{
      out = zeros([2, 4])  p = select(out, 0, 0)  v = copy_(p, a)  {}
      q = select(out, 0, {})  w = copy_(q, b)  return out }})",
                       between, second);
  };
  ExpectMissed("operand-written", filled("c = neg_(a)", 1));
  ExpectUnchanged(filled("", 0));
}

}  // namespace
}  // namespace graphopt
