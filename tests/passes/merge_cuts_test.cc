#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

struct MergeCutsTest : RewriteTest {
  MergeCutsTest() : RewriteTest("merge_cuts") {}

  static std::string Selects(const char* type) {
    return fmt::format(R"(graphopt 1 post_grad
      graph(x: {}) {{
        a = select(x, 0, 1)  b = select(x, 0, 0)  c = select(x, 0, -1)  d = select(x, 0, 2)
        return a, b, c, d }})",
                       type);
  }
};

TEST_F(MergeCutsTest, TakesPiecesTogether) {
  ExpectOps(Selects("f32[5, n]"), {"unbind.int"});
  ExpectOps(R"(graphopt 1 post_grad
    graph(x: f32[n, 12]) {
      a = slice(x, 1, 1, 3)  b = slice(x, 1, 3, 4)  overlaps = slice(x, 1, 2, 6)
      c = slice(x, 1, 7, 9)  d = slice(x, 1, 9, 11)
      return a, b, c, d, overlaps })",
            {"split_with_sizes", "slice.Tensor"});
}

TEST_F(MergeCutsTest, ASplitOfASplitIsOneSplit) {
  ExpectRewrite(R"(graph(x: f32[n, 16] grad) {
    p, q, r = split_with_sizes(x, [5, 4, 7], 1)
    a, b = split_with_sizes(p, [2, 3], 1)  s = slice(r, 1, 1, 6)  c, d = split_with_sizes(s, [1, 4], 1)
    y = cat([d, a, q, c, b], 1)  return y })",
                R"(graph(x: f32[n, 16] grad) {
    a, b, q, gap, c, d, rest = split_with_sizes(x, [2, 3, 4, 1, 1, 4, 1], 1)
    y = cat([d, a, q, c, b], 1)  return y })");
}

TEST_F(MergeCutsTest, ASplitWhosePiecesLoseTheirAxisIsAnUnbind) {
  ExpectOps(R"(graph(x: f32[n, 3, 2] grad) {
    p, q, r = split(x, 1, 1)  a = squeeze(p, 1)  b = select(q, 1, 0)  c = reshape(r, [-1, 2])
    y = addcmul(a, b, c)  return y })",
            {"unbind.int", "addcmul"});
}

TEST_F(MergeCutsTest, KeepsPiecesThatAreCutAcrossOrReadWholeOrWritten) {
  constexpr std::string_view kSplit = "graph(x: f32[4, 2]) { p, q = split_with_sizes(x, [1, 1], 1)";
  for (const char* rest :
       {"a, b = split_with_sizes(p, [1, 3], 0)  y = cat([b, a, q])  return y }",
        "a = reshape(p, [2, 2])  b = reshape(q, [2, 2])  y = mm(a, b)  return y }",
        "a = reshape(p, [4])  b = reshape(q, [4])  y = addcmul(a, b, q)  return y }",
        "a = reshape(p, [4])  b = reshape(q, [4])  y = add_(a, b)  return y }",
        "a = reshape(p, [4])  b = reshape(q, [4])  return a, b }"}) {
    ExpectUnchanged(fmt::format("{} {}", kSplit, rest));
  }
}

TEST_F(MergeCutsTest, KeepsViewsThatTheCallerMayWriteUnderAutogradAndAFewOfMany) {
  ExpectUnchanged(Selects("f32[5, n] grad"));
  ExpectUnchanged(Selects("f32[500, n]"));
}

}  // namespace
}  // namespace graphopt
