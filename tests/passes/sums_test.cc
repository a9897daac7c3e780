// The passes merge_sums and contract_products.
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::Contains;
using testing::Not;

struct AlgebraTest : RewriteTest {
  AlgebraTest() : RewriteTest("merge_sums,contract_products") {}
};

TEST_F(AlgebraTest, ALongSumOfPiecesIsOneReduction) {
  ExpectRewrite(R"(graph(x: f32[4, n] grad) {
    a, b, c, d = unbind(x, 0)
    p = add(a, 0)  q = add(p, b)  r = add(q, c)  y = add(r, d)
    return y
  })",
                "graph(x: f32[4, n] grad) { y = sum(x, [0]) return y }");
}

TEST_F(AlgebraTest, KeepsASumThatIsReadMidwayOrBroadcastsOrIsWritten) {
  const auto sum = [](const char* last, const char* between, const char* returned) {
    return fmt::format(
        "graph(a: f32[4], b: f32[4], c: f32[4], d: {}) {{ e = exp(b) p = add(a, e) q = add(p, c) "
        "{} "
        "y = add(q, d) return {} }}",
        last, between, returned);
  };
  ExpectOps(sum("f32[4]", "", "y"), {"exp", "stack", "sum.dim_IntList"});
  ExpectUnchanged(sum("f32[4]", "", "y, q"));
  ExpectUnchanged(sum("f32[1]", "", "y"));
  ExpectUnchanged(sum("f32[4]", "w = neg_(a)", "y"));
}

TEST_F(AlgebraTest, KeepsASumOfWhatMayAllBeNegativeZeroIfItsSignShows) {
  const auto sum = [](const char* reader) {
    return fmt::format(
        "graph(a: f32[4, 4], b: f32[4, 4], c: f32[4, 4], d: f32[4, 4]) {{ p = add(a, b) "
        "q = add(p, c) s = add(q, d) y = {} return y }}",
        reader);
  };
  ExpectMissed("not-provable", sum("reciprocal(s)"));
  ExpectOps(sum("mm(s, a)"), {"stack", "sum.dim_IntList", "mm"});
}

TEST_F(AlgebraTest, AMultiplyAndASumAreAProduct) {
  ExpectRewrite(R"(graph(g: f32[n, 3, 5] grad, e: f32[n, 5, 4] grad) {
    gates = unsqueeze(g, 3)  experts = unsqueeze(e, 1)
    terms = mul(gates, experts)  y = sum(terms, [2])
    return y
  })",
                "graph(g: f32[n, 3, 5] grad, e: f32[n, 5, 4] grad) { y = bmm(g, e) return y }");
  for (const std::string axes : {"[0]", "[0, 3]", "[-1], True"}) {
    EXPECT_THAT(
        OpsOf(Optimize("graph(a: f32[2, 1, 4, 5], b: f32[2, 3, 1, 5]) { t = mul(a, b) y = sum(t, " +
                       axes + ") return y }")
                  .graph),
        Not(Contains("mul.Tensor")));
  }
}

TEST_F(AlgebraTest, KeepsTermsThatAreNarrowReturnedOrOnAGpu) {
  const auto product = [](const char* dtype, const char* device, const char* returned) {
    return fmt::format(
        "graph(a: {0}[2, 1, 5] {1}, b: {0}[2, 3, 5] {1}) {{ t = mul(a, b) y = sum(t, [2]) return "
        "{2} }}",
        dtype, device, returned);
  };
  ExpectUnchanged(product("f16", "", "y"));
  ExpectUnchanged(product("f32", "on cuda:0", "y"));
  ExpectUnchanged(product("f32", "", "y, t"));
}

}  // namespace
}  // namespace graphopt
