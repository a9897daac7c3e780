#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

constexpr const char* kRegion = "graphopt.region";

struct FuseTilesTest : RewriteTest {
  FuseTilesTest() : RewriteTest("fuse_tiles") {}

  static std::string Network(std::string_view middle, std::string_view rows = "n",
                             std::string_view tail = "return y") {
    return fmt::format(
        R"(graph(x: f32[{}, 8], u: f32[8, 8] grad @parameter, v: f32[8, 8] grad @parameter) {{
      a = linear(x, u)  b = tanh(a)  {}  d = linear(c, v)  y = sigmoid(d)  {} }})",
        rows, middle, tail);
  }

  std::vector<std::string> Ops(const std::string& graph) { return OpsOf(Optimize(graph).graph); }
  std::string WhyItEnds() const {
    const auto found = std::ranges::find(remarks(), "ends-region", &Report::Remark::code);
    return found != remarks().end() ? found->message : "";
  }
};

using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(FuseTilesTest, TakesSiblingsOfUnequalWidthAndTheViewsBetweenThem) {
  ExpectOps(R"(graph(x: f32[n, 10], u: f32[3, 4] grad, v: f32[5, 6] grad) {
    p, q = split_with_sizes(x, [4, 6], 1)
    a = linear(p, u)  b = linear(q, v)  c = cat([a, b], 1)
    r = view(c, [size(n), 2, 4])  y = softmax(r, 2)  return y })",
            {kRegion});
}

TEST_F(FuseTilesTest, TellsRowsFromWeightsOfTheSameSize) {
  for (const char* rows : {"8", "1"}) {
    ExpectOps(Network("s = stack([b, b], 0)  c = amin(s, [0])", rows), {kRegion});
    EXPECT_THAT(Ops(Network("t = permute(b, [1, 0])  s = matmul(b, t)  c = matmul(s, b)", rows)),
                testing::SizeIs(testing::Gt(1)));
  }
}

TEST_F(FuseTilesTest, TakesPositionsAsRowsWhereSamplesAreFew) {
  for (const auto& [shape, rows] : {std::pair("2, 40", "40"),
                                    {"1, n", "n"},
                                    {"2, 3, 17", "17"},
                                    {"8, 40", "8"},
                                    {"n, 40", "n"},
                                    {"2, 15", "2"}}) {
    ExpectOps(Network("c = relu(b)", shape), {kRegion});
    Optimize(Network("c = relu(b)", shape));
    const auto found = std::ranges::find(remarks(), "region", &Report::Remark::code);
    ASSERT_NE(found, remarks().end());
    EXPECT_THAT(found->message, HasSubstr(fmt::format("over {} rows", rows)));
  }
}

TEST_F(FuseTilesTest, EndsAtACallThatMixesThePositions) {
  EXPECT_THAT(Ops(Network("c = softmax(b, 1)", "2, 40")),
              ElementsAre(kRegion, "softmax.int", kRegion));
}

TEST_F(FuseTilesTest, EndsAtACallThatMixesTheRows) {
  EXPECT_THAT(Ops(Network("c = softmax(b, 0)", "8")), ElementsAre(kRegion, "softmax.int", kRegion));
  EXPECT_THAT(WhyItEnds(), HasSubstr("mixes the rows"));
  EXPECT_THAT(Ops(Network("m = mean(b, [0])  c = sub(b, m)")),
              ElementsAre(kRegion, "mean.dim", kRegion));
}

TEST_F(FuseTilesTest, TakesADropoutWhoseMaskCanBeDrawnBeforehand) {
  ExpectOps(Network("c = dropout(b, 0.5, True)"), {"ones", "dropout", kRegion});
  EXPECT_THAT(Ops(Network("s = stack([b, b], 1)  t = permute(s, [0, 2, 1])  e = dropout(t, 0.5, "
                          "True)  c = sum(e, [2])")),
              ElementsAre(kRegion, "permute", "dropout", kRegion));
  Set("profit", "estimate");
  ExpectUnchanged("graph(x: f32[1, 8]) { h = dropout(x, 0.5, True)  y = relu(h)  return y }");
}

TEST_F(FuseTilesTest, EndsAtAWrite) {
  EXPECT_THAT(Ops(Network("z = zero_(x)  c = add(b, x)")),
              testing::IsSupersetOf({"linear", "zero_", kRegion}));
}

TEST_F(FuseTilesTest, TakesLookupsUnlessTheirGradientIsSparse) {
  const auto lookups = [](std::string_view last) {
    return fmt::format(R"(graph(ids: i64[n, 2], t: f32[5, 4] grad @parameter,
      u: f32[7, 4] grad @parameter) {{
      i, j = unbind(ids, 1)  a = embedding(t, i, 1)  b = embedding(u, j{})  c = mul(a, b)
      y = tanh(c)  return y }})",
                       last);
  };
  ExpectOps(lookups(""), {kRegion});
  EXPECT_THAT(Ops(lookups(", -1, False, True")), testing::IsSupersetOf({"embedding", kRegion}));
}

TEST_F(FuseTilesTest, AViewThatIsReadOutsideStaysAView) {
  EXPECT_THAT(Ops(Network("c = permute(b, [0, 1])", "n", "z = slice(y, 1, 0, 2)  return y, z")),
              testing::Contains("slice.Tensor"));
}

TEST_F(FuseTilesTest, ResultsThatMayGetSeparateBackwardsStayApart) {
  EXPECT_THAT(Ops(Network("e = linear(x, v)  c = relu(e)", "n", "return b, y")),
              ElementsAre(kRegion, kRegion));
}

TEST_F(FuseTilesTest, SuchResultsShareARegionIfOnlyParametersAreTheirOwn) {
  Set("fuse_tiles.across_results", "true");
  ExpectOps(Network("e = linear(x, v)  c = relu(e)", "n", "return b, y"), {kRegion});
  EXPECT_THAT(Ops(Network("c = relu(b)", "n", "return b, y")), ElementsAre(kRegion, kRegion));
  EXPECT_THAT(Ops(Network("s = cumsum(v, 0)  e = linear(x, s)  c = relu(e)", "n", "return b, y")),
              testing::UnorderedElementsAre(kRegion, "cumsum", kRegion));
}

TEST_F(FuseTilesTest, LeavesOtherDTypesDevicesAndLargeWeights) {
  for (const auto& [x, w] : {std::pair("f64[n, 8]", "f64[8, 8]"),
                             {"f32[n, 8] on cuda:0", "f32[8, 8] on cuda:0"},
                             {"f32[1, 512]", "f32[512, 512]"}})
    ExpectUnchanged(
        fmt::format("graph(x: {}, w: {}) {{ h = linear(x, w)  y = relu(h)  return y }}", x, w));
}

TEST_F(FuseTilesTest, FusesOnlyWhereItPays) {
  Set("profit", "estimate");
  ExpectMissed(
      "unprofitable",
      "graph(x: f32[1, 256], w: f32[256, 256]) { h = linear(x, w)  y = relu(h)  return y }");
  ExpectOps(R"(graph(x: f32[256, 32], u: f32[64, 32], v: f32[1, 64]) {
    h = linear(x, u)  r = relu(h)  s = linear(r, v)  y = sigmoid(s)  return y })",
            {kRegion});
}

TEST_F(FuseTilesTest, DifferentiationSeesThroughARegion) {
  Set("passes", "fuse_tiles,differentiate");
  const Module pair = Optimize(Network("c = relu(b)"));
  EXPECT_THAT(OpsOf(pair.backward.value().graph), testing::Contains("threshold_backward"));
}

}  // namespace
}  // namespace graphopt
