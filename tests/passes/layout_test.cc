#include <random>

#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

struct LayoutTest : RewriteTest {
  LayoutTest() : RewriteTest("simplify_layout") {}
};

TEST_F(LayoutTest, ForwardsTheSourceOfARejoinedSplit) {
  ExpectRewrite(R"(graph(x: f32[n, 8]) {
    a, b = split(x, [2, 6], dim=1)
    y = cat([a, b], dim=1)
    z = relu(y)
    return z
  })",
                "graph(x: f32[n, 8]) { z = relu(x)  return z }");
}

TEST_F(LayoutTest, KeepsACopyThatIsWrittenOrReturned) {
  ExpectOps(
      "graph(x: f32[n, 8]) { a, b = split(x, 4, 1)  y = cat([a, b], 1)  z = relu_(y)  s = sum(z, "
      "[0])  return s }",
      {"clone", "relu_", "sum.dim_IntList"});
  ExpectOps("graph(x: f32[n, 8]) { a, b = split(x, 4, 1)  y = cat([a, b], 1)  return y }",
            {"clone"});
  ExpectOps(
      "graph(x: f32[n, 8]) { a, b = split(x, 4, 1)  y = cat([a, b], 1)  w = relu_(x)  z = exp(y)  "
      "return z }",
      {"split_with_sizes", "cat", "relu_", "exp"});
}

TEST_F(LayoutTest, MergesOnlyNeighboursThatAreInOrder) {
  ExpectRewrite(R"(graph(x: f32[3, 10], u: f32[3, 1]) {
    a, b, c, d, e = split(x, [1, 2, 3, 2, 2], 1)
    y = cat([d, e, u, a, b, a], 1)
    return y
  })",
                R"(graph(x: f32[3, 10], u: f32[3, 1]) {
    a, b, c, d, e = split(x, [1, 2, 3, 2, 2], 1)
    de = slice(x, 1, 6, 10)
    ab = slice(x, 1, 0, 3)
    y = cat([de, u, ab, a], 1)
    return y
  })");
  ExpectUnchanged("graph(x: f32[3, 2]) { a, b, c = unbind(x)  y = cat([c, b, a])  return y }");
}

TEST_F(LayoutTest, KeepsPiecesThatMayOrMayNotFillAnInnerAxis) {
  const auto pieces_of = [](std::string_view columns) {
    return fmt::format(R"(graph(x: f32[3, {}]) {{
      a = select(x, 1, 0)
      b = select(x, 1, 1)
      y = stack([a, b], 1)
      return y
    }})",
                       columns);
  };
  ExpectOps(pieces_of("5"), {"slice.Tensor", "clone"});
  ExpectUnchanged(pieces_of("n"));
}

TEST_F(LayoutTest, JoiningOnAnotherAxisMovesData) {
  ExpectRewrite(R"(graph(x: f32[n, 6]) {
    a, b, c = split(x, 2, 1)
    y = stack([a, b, c])
    z = sum(y, [2])
    return z
  })",
                R"(graph(x: f32[n, 6]) {
    r = reshape(x, [-1, 3, 2])
    y = permute(r, [1, 0, 2])
    z = sum(y, [2])
    return z
  })");
}

TEST_F(LayoutTest, CopiesWhereStridesWouldShow) {
  ExpectOps("graph(x: f32[2, 3]) { a, b = unbind(x)  y = stack([a, b], 1)  z = exp(y)  return z }",
            {"permute", "clone", "exp"});
}

TEST_F(LayoutTest, RestoresALayoutThatAnAxisOfLengthOneDecided) {
  Set("passes", "default");
  const Module module = Optimize(R"(graph(x: f32[2, 1]{2, 2}, z: f32[1, 4, 1]) {
    y = einsum("da,abe->ebda", [x, z])
    return y
  })");
  EXPECT_EQ(module.graph.type(ValueNamed(module.graph, "y")).strides[1], 1);
}

TEST_F(LayoutTest, MergesSymbolicSections) {
  ExpectOps(R"(symbol n(min=6) graph(x: f32[n, 3]) {
    a, b, c = split(x, [1, 1, size(n - 2)])
    y = cat([b, c])
    z = mul(y, 2)
    return z
  })",
            {"slice.Tensor", "mul.Tensor"});
}

TEST_F(LayoutTest, LeavesACatThatPromotes) {
  ExpectUnchanged(
      "graph(x: f32[3, 4], e: f64[0]) { a, b = split(x, 2, 1)  y = cat([e, a, b], 1)  return y }");
}

TEST_F(LayoutTest, DoesNotLookThroughNoGrad) {
  ExpectUnchanged(
      "graph(x: f32[4] grad) { a, b = split(x, 2) @no_grad  y = cat([a, b])  z = exp(y)  return z "
      "}");
}

TEST_F(LayoutTest, InlinesNestedCatsThatNothingElseUses) {
  ExpectRewrite(R"(graph(a: f32[2], b: f32[2], c: f32[2]) {
    kept = cat([b, c])
    inner = cat([c, a])
    middle = cat([inner, b])
    y = cat([a, kept, middle])
    return y, kept
  })",
                "graph(a: f32[2], b: f32[2], c: f32[2]) { kept = cat([b, c])  y = cat([a, kept, c, "
                "a, b])  return y, kept }");
  ExpectUnchanged(
      "graph(a: f32[2], b: f32[2]) { inner = cat([a, b])  w = relu_(a)  y = cat([inner, b])  "
      "return y }");
}

TEST_F(LayoutTest, TakesCutsOfAJoinFromItsOperands) {
  ExpectRewrite(R"(graph(a: f32[n] grad, b: f32[m] grad) {
    j = cat([a, b])
    p, q = split(j, [size(n), size(m)])
    y = cat([q, p])
    return y
  })",
                "graph(a: f32[n] grad, b: f32[m] grad) { y = cat([b, a])  return y }");
  ExpectOps(
      "graph(a: f32[4], b: f32[4]) { j = cat([a, b])  p = slice(j, 0, 5, 7)  y = exp(p)  return y "
      "}",
      {"slice.Tensor", "exp"});
  ExpectOps(
      "graph(a: f32[4], b: f32[4]) { j = stack([a, b], 1)  p = select(j, 1, -1)  y = cumsum(p, 0)  "
      "return y }",
      {"cumsum"});
  ExpectUnchanged(
      "graph(a: f32[4], b: f32[4]) { j = cat([a, b])  p = slice(j, 0, 3, 5)  y = exp(p)  return y "
      "}");
}

TEST_F(LayoutTest, KeepsAJoinThatShows) {
  ExpectMissed("copy-observable",
               "graph(a: f32[4], b: f32[4]) { j = stack([a, b])  p, q = unbind(j)  return p, q }");
  ExpectMissed("gradient-paths-differ",
               "graph(a: f32[4] grad, b: f32[4] grad) { j = stack([a, b])  p, q = unbind(j)  y = "
               "exp(p)  return y }");
}

TEST_F(LayoutTest, UnbindsAnAxisWhereItLies) {
  ExpectRewrite(R"(graph(x: f32[n, 2, 4] grad) {
    p = permute(x, [1, 0, 2])
    a, b = unbind(p)
    y = mul(a, b)
    return y
  })",
                "graph(x: f32[n, 2, 4] grad) { a, b = unbind(x, 1)  y = mul(a, b)  return y }");
}

TEST_F(LayoutTest, KeepsAPermuteThatAnUnbindNeeds) {
  ExpectUnchanged(
      "graph(x: f32[4, 2, 4]) { p = permute(x, [1, 2, 0])  a, b = unbind(p)  y = mul(a, b)  return "
      "y }");
  ExpectUnchanged(
      "graph(x: f32[4, 2]) { p = permute(x, [1, 0])  a, b = unbind(p)  y = mul(a, b)  return y, p "
      "}");
}

TEST_F(LayoutTest, ShortensChainsOfViews) {
  ExpectOps(R"(graph(x: f32[n, 3, 4]) {
    a = transpose(x, 0, 2)
    b = unsqueeze(a, 1)
    c = transpose(b, 0, 3)
    d = squeeze(c, 1)
    y = exp(d)
    return y
  })",
            {"exp"});
  ExpectUnchanged("graph(x: f32[2, 3]) { a = t(x)  b = reshape(a, [2, 3])  y = exp(b)  return y }");
}

TEST_F(LayoutTest, DeclinesWhatDoesNotPay) {
  Set("profit", "estimate");
  ExpectMissed(
      "unprofitable",
      "graph(x: f32[6], u: f32[2]) { a, b, c = split(x, 2)  y = cat([a, b, u])  return y, c }");
}

// Cuts a tensor up, does the same random thing to each piece, and joins a random run of them.
TEST_F(LayoutTest, RandomMazesKeepTheirValues) {
  std::mt19937 random(7);
  const auto below = [&](size_t limit) { return random() % limit; };
  const std::vector<std::string> steps = {
      "transpose({}, 0, -1)", "reshape({}, [2, -1])",  "flatten({})",          "unsqueeze({}, 1)",
      "slice({}, -1, 1)",     "slice({}, 0, 0, 9, 2)", "reshape({}, [-1, 3])", "clone({})"};
  size_t applied = 0;
  for (int round = 0; round < 400; ++round) {
    std::string body =
        fmt::format(below(2) == 0 ? fmt::runtime("p0, p1, p2, p3 = chunk(x, 4, {})\n")
                                  : fmt::runtime("p0, p1, p2, p3 = unbind(x, {})\n"),
                    below(2) * 2);
    std::vector<std::string> pieces = {"p0", "p1", "p2", "p3"};
    for (size_t depth = below(3); depth > 0; --depth) {
      const std::string& step = steps[below(steps.size())];
      for (std::string& piece : pieces) {
        body += fmt::format("{}_ = {}\n", piece, fmt::format(fmt::runtime(step), piece));
        piece += '_';
      }
    }
    if (below(3) == 0) std::swap(pieces[below(4)], pieces[below(4)]);
    pieces.erase(pieces.begin(), pieces.begin() + below(3));
    const std::string text = fmt::format(
        "graph(x: f32[4, 6, 4, 2]) {{\n{}y = {}([{}], {})\nz = {}\nreturn z }}", body,
        below(2) == 0 ? "cat" : "stack", fmt::join(pieces, ", "), below(2) == 0 ? 0 : -1,
        std::array{"exp(y)", "cumsum(y, 0)", "alias(y)"}[below(3)]);
    if (ErrorOf(text) != "accepted") continue;
    SCOPED_TRACE(text);
    Set("passes", "cleanup");
    Optimize(text);
    applied += std::ranges::count(remarks(), "rejoin", &Report::Remark::code);
  }
  EXPECT_GT(applied, 150);
}

}  // namespace
}  // namespace graphopt
