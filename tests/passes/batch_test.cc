#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::AllOf;
using testing::Contains;

struct BatchTest : RewriteTest {
  BatchTest() : RewriteTest("batch,cleanup") {}

  // `inputs` and `body` are repeated for each sibling, with its number for `{0}`. Each sibling's
  // `y{0}` goes into one stack.
  static std::string Siblings(int count, std::string_view shared, std::string_view inputs,
                              std::string_view body) {
    std::string header(shared), lines, results;
    for (int i = 0; i < count; ++i) {
      header += fmt::format(fmt::runtime(inputs), i);
      lines += fmt::format(fmt::runtime(body), i) + "\n";
      results += fmt::format("y{}, ", i);
    }
    return fmt::format("graph({}) {{\n{}all = stack([{}])\ntotal = cumsum(all, 0)\nreturn total }}",
                       header, lines, results);
  }

  size_t Count(const std::string& text, std::string_view op) {
    return std::ranges::count(OpsOf(Optimize(text).graph), op);
  }
};

TEST_F(BatchTest, LinearsOnOneInputBecomeOneWideLinear) {
  ExpectOps(Siblings(3, "x: f32[n, 5, 4],", "w{0}: f32[6, 4], b{0}: f32[6],",
                     "y{0} = linear(x, w{0}, b{0})"),
            {"cat", "cat", "linear", "reshape", "permute", "cumsum"});
}

TEST_F(BatchTest, LinearsOnSeparateInputsAtAnyRank) {
  for (const std::string shape : {"4", "n, 4", "2, n, 4", "2, 1, 3, 4"}) {
    const std::string inputs =
        "x{0}: f32[" + shape + "] grad, w{0}: f32[6, 4] grad, b{0}: f32[6] grad,";
    EXPECT_EQ(Count(Siblings(3, "", inputs, "y{0} = linear(x{0}, w{0}, b{0})"), "baddbmm"), 1)
        << shape;
    EXPECT_EQ(Count(Siblings(3, "", inputs, "y{0} = linear(x{0}, w{0})"), "bmm"), 1) << shape;
  }
}

TEST_F(BatchTest, NothingStandsBetweenTheGroupsOfAChain) {
  ExpectOps(
      R"(graph(x: f32[n, 6] grad) {
    a, b, c = split(x, 2, 1)
    a1 = layer_norm(a, [2])  a2 = tanh(a1)  a3 = exp(a2)  a4 = detach(a)  a5 = mul(a3, a4)
    c1 = layer_norm(c, [2])  c2 = tanh(c1)  c3 = exp(c2)  c4 = detach(c)  c5 = mul(c3, c4)
    b1 = layer_norm(b, [2])  b2 = tanh(b1)  b3 = exp(b2)  b4 = detach(b)  b5 = mul(b3, b4)
    y = stack([a5, b5, c5])
    z = cumsum(y, 0)
    return z
  })",
      {"reshape", "permute", "layer_norm", "tanh", "exp", "detach", "mul.Tensor", "cumsum"});
}

TEST_F(BatchTest, ProjectionsOfManyHeadsAreOrderedByRole) {
  const Module module = Optimize(
      Siblings(3, "x: f32[5, 4],", "wq{0}: f32[2, 4], wk{0}: f32[2, 4], wv{0}: f32[2, 4],", R"(
    q{0} = linear(x, wq{0})  k{0} = linear(x, wk{0})  v{0} = linear(x, wv{0})
    kt{0} = t(k{0})  s{0} = matmul(q{0}, kt{0})  p{0} = softmax(s{0}, -1)  y{0} = matmul(p{0}, v{0}))"));
  EXPECT_THAT(OpsOf(module.graph),
              AllOf(Contains("cat").Times(1), Contains("stack").Times(0),
                    Contains("linear").Times(1), Contains("softmax.int").Times(1)));
}

TEST_F(BatchTest, EachSelectionTakesOnlyItsOwnOps) {
  const std::string text =
      Siblings(4, "", "x{0}: f32[8] grad,",
               "d{0} = dropout(x{0}, 0.5, True)  e{0} = detach(x{0})  y{0} = add(d{0}, e{0})");
  Set("passes", "batch_dropout");
  EXPECT_THAT(OpsOf(Optimize(text).graph),
              AllOf(Contains("dropout").Times(1), Contains("detach").Times(4)));
  Set("passes", "batch_detach");
  const Module module = Optimize(text);
  EXPECT_THAT(OpsOf(module.graph),
              AllOf(Contains("dropout").Times(4), Contains("detach").Times(1)));
  EXPECT_EQ(module.numerics, Numerics::kBitExact);
}

TEST_F(BatchTest, DropoutsThatAreNotBatchedKeepTheirOrder) {
  Set("passes", "batch_pointwise");
  ExpectMissed(
      "not-independent",
      Siblings(
          2, "", "x{0}: f32[64],",
          "d{0} = dropout(x{0}, 0.5, True)  e{0} = tanh(d{0})  y{0} = dropout(e{0}, 0.5, True)"));
}

TEST_F(BatchTest, NoGroupMovesOneDropoutPastAnother) {
  const Module module = Optimize(R"(graph(x: f32[64], u: f32[32]) {
    a = tanh(x)  d1 = dropout(a, 0.5, True)  d2 = dropout(d1, 0.5, True)
    e = dropout(u, 0.25, True)  f = cat([e, e])  b = tanh(f)
    y = mul(d2, b)
    return y
  })");
  EXPECT_THAT(OpsOf(module.graph), AllOf(Contains("dropout").Times(3), Contains("tanh").Times(2)));
  EXPECT_EQ(module.numerics, Numerics::kBitExact);
}

TEST_F(BatchTest, SiblingsShareAFullSignature) {
  for (const char* odd : {"sub(u, v, alpha=2)", "sub(u, wide)", "sub(u, row)", "sub(u, v) @no_grad",
                          "sub(u, learned)"}) {
    ExpectUnchanged(fmt::format(
        R"(graph(a: f32[2, 2], b: f32[2, 2], u: f32[2, 2], v: f32[2, 2], wide: f64[2, 2],
                                         row: f32[2], learned: f32[2, 2] grad) {{
      p = sub(a, b)  q = {}  y = cat([p, q])  return y }})",
        odd));
  }
}

TEST_F(BatchTest, LeavesCallsThatWaitForEachOther) {
  ExpectMissed("not-independent", "graph(x: f32[4]) { a = tanh(x)  b = tanh(a)  return b }");
  ExpectMissed(
      "not-independent",
      "graph(x: f32[4]) { a = tanh(x)  w = add_(x, 1)  b = tanh(x)  y = mul(a, b)  return y }");
}

TEST_F(BatchTest, CrossedGroupsMakeNoCycle) {
  // Batching both the sines and the cosines would make each group wait for the other.
  const Module module = Optimize(R"(graph(x: f32[4], u: f32[4]) {
    a = sin(x)  b = cos(a)  c = cos(u)  d = sin(c)  y = mul(b, d)  return y })");
  EXPECT_EQ(std::ranges::count(OpsOf(module.graph), "unbind.int"), 1);
}

TEST_F(BatchTest, NothingMovesAcrossAnUnknownOp) {
  AllowUnchecked();
  ExpectMissed("not-independent",
               "graph(x: f32[4], u: f32[4]) { a = tanh(x)  s = lib.step()  b = tanh(u)  y = mul(a, "
               "b)  return y }");
  EXPECT_EQ(Count("graph(x: f32[4], u: f32[4]) { a = tanh(x)  s: f32[] = lib.peek(x) @pure  b = "
                  "tanh(u)  y = mul(a, b)  return y }",
                  "tanh"),
            1);
}

TEST_F(BatchTest, LeavesWritesAndAliases) {
  ExpectMissed("writes-in-place", Siblings(3, "", "x{0}: f32[4],", "y{0} = relu_(x{0})"));
  ExpectMissed(
      "alias-observable",
      "graph(x: f32[4] grad, u: f32[4] grad) { a = detach(x)  b = detach(u)  return a, b }");
  // The rewriter would allow this copy, since nothing writes to the views or returns them.
  ExpectMissed("alias-observable", R"(graph(x: f32[2, 3] grad, u: f32[2, 3] grad) {
    a = permute(x, [1, 0]) @no_grad  b = permute(u, [1, 0]) @no_grad  y = mul(a, b)  return y })");
}

TEST_F(BatchTest, CopiesOutResultsThatAreReturnedOrWritten) {
  ExpectOps("graph(x: f32[4], u: f32[4]) { a = tanh(x)  b = tanh(u)  return a, b }",
            {"stack", "tanh", "unbind.int", "clone", "clone"});
  ExpectOps(
      "graph(x: f32[4], u: f32[4]) { a = tanh(x)  b = tanh(u)  w = relu_(a)  y = mul(a, b)  return "
      "y }",
      {"stack", "tanh", "unbind.int", "clone", "relu_", "mul.Tensor"});
}

TEST_F(BatchTest, KeepsVisibleStrides) {
  EXPECT_EQ(Count("graph(x: f32[2, 3]{1, 2}, u: f32[2, 3]) { a = tanh(x)  b = tanh(u)  p = exp(a)  "
                  "q = sin(b)  return p, q }",
                  "tanh"),
            1);
}

TEST_F(BatchTest, AGradientThatWasNoneStaysNone) {
  ExpectMissed("gradient-paths-differ",
               R"(graph(x: f32[2, 4], v: f32[3, 4] grad, w: f32[3, 4] grad) {
    a = linear(x, v)  b = linear(x, w)  return a, b })");
  ExpectMissed("gradient-paths-differ",
               R"(graph(x: f32[2, 4], v: f32[3, 4] grad, w: f32[3, 4] grad) {
    a = linear(x, v)  b = linear(x, w)  stopped = detach(b)  y = cat([a, stopped])  return y })");
}

TEST_F(BatchTest, GradientsAreFollowedThroughUnknownTypes) {
  ExpectMissed("gradient-paths-differ", R"(graph(x: f32[n, 4] grad, u: f32[n, 4] grad) {
    a = relu(x)  b = relu(u)  p = .squeeze(a)  q = .squeeze(b)  return p, q })");
}

TEST_F(BatchTest, ProfitIsJudgedForTheWholeChainOnTheTarget) {
  Set("profit", "estimate");
  const auto chain = [](int rows, std::string_view body) {
    return Siblings(8, "", fmt::format("x{{0}}: f32[{}, 16],", rows), body);
  };
  constexpr std::string_view kTwo = "a{0} = tanh(x{0})  y{0} = sin(a{0})";
  EXPECT_EQ(Count(chain(8, kTwo), "tanh"), 1);
  ExpectMissed("unprofitable", chain(4096, kTwo));
  Set("target", "sm_90");
  EXPECT_EQ(Count(chain(4096, kTwo), "tanh"), 1);
}

TEST_F(BatchTest, BatchesInsideASubgraph) {
  AllowUnchecked();
  const Module module = Optimize(R"(graph(x: f32[4]) {
    body = attribute "body"
    y = torch.ops.higher_order.wrap(body, x, x)
    return y
    subgraph "body"(p: f32[4], q: f32[4]) { a = tanh(p)  b = tanh(q)  c = mul(a, b)  return c }
  })");
  EXPECT_THAT(OpsOf(module.graph.subgraphs[0].graph), Contains("tanh").Times(1));
}

}  // namespace
}  // namespace graphopt
