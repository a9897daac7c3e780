// Batching calls of unequal sizes, and where the cost model stops it.
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

struct UnequalTest : RewriteTest {
  UnequalTest() : RewriteTest("batch,cleanup,merge_vectors") {}

  size_t Count(std::string_view op, const std::string& text) {
    return std::ranges::count(OpsOf(Optimize(text).graph), op);
  }

  // `y{0}` is each sibling's result, `{0}` its number, and `{1}` a size of its own.
  static std::string Siblings(int count, std::string_view shared, std::string_view inputs,
                              std::string_view body) {
    std::string header(shared), lines, results;
    for (int i = 0; i < count; ++i) {
      header += fmt::format(fmt::runtime(inputs), i, 3 + i);
      lines += fmt::format(fmt::runtime(body), i, 3 + i) + "\n";
      results += fmt::format("y{}, ", i);
    }
    return fmt::format(
        "graph({}) {{\n{}all = cat([{}], 1)\ntotal = cumsum(all, 0)\nreturn total }}", header,
        lines, results);
  }
};

TEST_F(UnequalTest, TablesOfUnequalHeightBecomeOne) {
  constexpr std::string_view kInputs = "t{0}: f32[{1}, 4] grad, i{0}: i64[n],";
  EXPECT_EQ(Count("embedding", Siblings(3, "", kInputs, "y{0} = embedding(t{0}, i{0}, {0})")), 1);
  ExpectMissed("not-provable",
               Siblings(3, "", kInputs, "y{0} = embedding(t{0}, i{0}, -1, False, True)"));
}

TEST_F(UnequalTest, BagsOfUnequalLengthBecomeOne) {
  const auto bags = [](const char* last) {
    return Siblings(
        3, "", "t{0}: f32[{1}, 4], i{0}: i64[{1}],",
        std::string(
            "s{0} = arange(0, 3, 2)  y{0}, a{0}, b{0}, c{0} = aten.embedding_bag.padding_idx(t{0}, "
            "i{0}, s{0}, False, 1, False, None, False, ") +
            last + ")");
  };
  EXPECT_EQ(Count("embedding_bag.padding_idx", bags("None")), 1);
  EXPECT_EQ(Count("embedding_bag.padding_idx", bags("0")), 3);
}

TEST_F(UnequalTest, LinearsOfUnequalWidthJoinOnOneInputOnly) {
  ExpectOps(Siblings(3, "x: f32[n, 4],", "w{0}: f32[{1}, 4],", "y{0} = linear(x, w{0})"),
            {"cat", "linear", "cumsum"});
  ExpectUnchanged(
      Siblings(3, "", "x{0}: f32[n, 4], w{0}: f32[{1}, 4],", "y{0} = linear(x{0}, w{0})"));
  ExpectMissed("not-provable", Siblings(3, "x: f32[n, 4], b: f32[1],", "w{0}: f32[{1}, 4],",
                                        "y{0} = linear(x, w{0}, b)"));
}

TEST_F(UnequalTest, BatchNormsHandTheirStatisticsAndCountersBack) {
  constexpr std::string_view kInputs =
      "x{0}: f32[5, {1}] grad, m{0}: f32[{1}], v{0}: f32[{1}], c{0}: i64[],";
  constexpr std::string_view kBody =
      "k{0} = add_(c{0}, 1)  y{0} = batch_norm(x{0}, None, None, m{0}, v{0}, True, 0.1, 1e-5, "
      "True)";
  const std::vector<std::string> ops = OpsOf(Optimize(Siblings(3, "", kInputs, kBody)).graph);
  EXPECT_THAT(
      ops, testing::IsSupersetOf(
               {"_foreach_add_.Scalar", "_native_batch_norm_legit_functional", "_foreach_copy_"}));
  EXPECT_EQ(OpsOf(Optimize(Siblings(9, "", kInputs, kBody)).graph), ops);
  EXPECT_EQ(Count("batch_norm",
                  Siblings(3, "m: f32[4], v: f32[4],", "x{0}: f32[5, 4],",
                           "y{0} = batch_norm(x{0}, None, None, m, v, True, 0.1, 1e-5, True)")),
            3);
}

TEST_F(UnequalTest, WritesThatOverlapOrTakeGradientsStayApart) {
  ExpectOps(
      "graph(a: f32[4], b: f32[2], x: f32[4], y: f32[2]) { p = copy_(a, x) q = copy_(b, y) return "
      "x }",
      {"_foreach_copy_"});
  ExpectUnchanged(
      "graph(a: f32[4], b: f32[4], x: f32[4]) { p = copy_(a, x) q = copy_(b, a) return x }");
  ExpectUnchanged(
      "graph(x: f32[4] grad) { a = exp(x) b = sin(x) p = add_(a, 1) q = add_(b, 1) return a, b }");
}

TEST_F(UnequalTest, ChannelOpsConvolutionsAndAttentionFire) {
  constexpr std::string_view kInputs =
      "x{0}: f32[2, 4, 5], w{0}: f32[4], f{0}: f32[6, 2, 3], g{0}: f32[5],";
  for (const auto& [op, arguments] : {std::pair("group_norm", "x{0}, 2, w{0}, w{0}"),
                                      {"prelu", "x{0}, w{0}"},
                                      {"rms_norm", "x{0}, [5], g{0}"},
                                      {"conv1d", "x{0}, f{0}, None, 1, 0, 1, 2"},
                                      {"scaled_dot_product_attention", "x{0}, x{0}, x{0}"}}) {
    const std::string body = fmt::format("y{{0}} = {}({})", op, arguments);
    EXPECT_EQ(Count(op, Siblings(3, "", kInputs, body)), 1) << op;
  }
  ExpectUnchanged(Siblings(3, "x: f32[2, 4, 5],", "f{0}: f32[{1}, 4, {1}],",
                           "y{0} = conv1d(x, f{0}, None, 9)"));
  EXPECT_EQ(Count("scaled_dot_product_attention",
                  Siblings(3, "", "x{0}: f32[2, {1}, 5],",
                           "y{0} = scaled_dot_product_attention(x{0}, x{0}, x{0})")),
            3);
}

TEST_F(UnequalTest, RepeatedPiecesAreOneGather) {
  std::string body;
  for (int i = 0; i < 6; ++i) body += fmt::format("y{} = mul({}, w{})\n", i, "cabcba"[i], i);
  const std::string header =
      "graph(x: f32[3, 4] grad, w: f32[6, 4]) { a, b, c = unbind(x)  w0, w1, w2, w3, w4, w5 = "
      "unbind(w)\n";
  const std::string end = "all = stack([y0, y1, y2, y3, y4, y5])  y = cumsum(all, 0)  return y }";
  EXPECT_GT(Count("index_select", header + body + end), 0);
  EXPECT_EQ(Count("index_select", "graphopt 1 post_grad\n" + header + body + end), 0);
}

TEST_F(UnequalTest, JoinsOfVectorsAreOneUnlessAWriteComesBetween) {
  const auto joins = [](const char* between) {
    return fmt::format(
        "graph(a: f32[2], b: f32[2], c: f32[2]) {{ p = cat([a, b]) q = cat([b, a]) {} r = cat([a, "
        "c]) y = addcmul(p, q, r) return y }}",
        between);
  };
  ExpectOps(joins(""), {"cat", "split_with_sizes", "addcmul"});
  ExpectUnchanged(joins("w = neg_(c)"));
}

// These graphs are too large to evaluate quickly, so they are only rewritten.
std::vector<std::string> OpsByCost(const std::string& text, Options options = {}) {
  Program program = Program::Parse(text).value();
  options.emplace_back("passes", "batch,cleanup");
  EXPECT_TRUE(RunPasses(program, options).ok());
  return OpsOf(Parse(program.ToJson()).graph);
}

TEST_F(UnequalTest, TheCostModelLeavesOutThePartOfAChainThatLoses) {
  const auto ops =
      OpsByCost(Siblings(16, "", "t{0}: f32[1000000, 8], i{0}: i64[4],",
                         "e{0} = embedding(t{0}, i{0})  a{0} = tanh(e{0})  y{0} = exp(a{0})"));
  EXPECT_EQ(std::ranges::count(ops, "embedding"), 16);
  EXPECT_EQ(std::ranges::count(ops, "tanh"), 1);
}

TEST_F(UnequalTest, TheCostModelSplitsAGroupThatOverflowsTheCache) {
  std::string pieces, body, sum = "zero = sum(x, [0])  s0 = mul(zero, 0)\n";
  constexpr int kCount = 256;
  for (int i = 0; i < kCount; ++i) {
    pieces += fmt::format("{}x{}", i == 0 ? "" : ", ", i);
    body += fmt::format(
        "a{0} = tanh(x{0})  b{0} = exp(a{0})  y{0} = sum(b{0}, [0])  s{1} = maximum(s{0}, y{0})\n",
        i, i + 1);
  }
  const auto ops =
      OpsByCost(fmt::format("graph(x: f32[{0}, 8192]) {{ {1} = unbind(x)\n{2}{3}return s{0} }}",
                            kCount, pieces, sum, body));
  EXPECT_THAT(std::ranges::count(ops, "tanh"),
              testing::AllOf(testing::Gt(1), testing::Lt(kCount / 8)));
}

TEST_F(UnequalTest, TheCostModelSeesAWeightThatMatmulWouldRepeat) {
  const auto products = [](const char* left, const char* right) {
    const std::string inputs = fmt::format("a{{0}}: {}, b{{0}}: {},", left, right);
    return std::ranges::count(
        OpsByCost(Siblings(8, "", inputs, "p{0} = matmul(a{0}, b{0})  y{0} = tanh(p{0})")),
        "matmul");
  };
  EXPECT_EQ(products("f32[32, 32] grad", "f32[16, 32, 1]"), 1);
  // Each of these folds, but their stacks would not.
  EXPECT_EQ(products("f32[1, 32, 32] grad", "f32[16, 32, 1]"), 8);
}

TEST_F(UnequalTest, FusionLeavesNothingToGainFromPointwiseOps) {
  const std::string text = Siblings(8, "", "x{0}: f32[32, 32],", "y{0} = tanh(x{0})");
  EXPECT_EQ(std::ranges::count(OpsByCost(text), "tanh"), 1);
  EXPECT_EQ(std::ranges::count(OpsByCost(text, {{"assume_fusion", "true"}}), "tanh"), 8);
}

TEST_F(UnequalTest, FusedCallsAreNotWorthAStack) {
  std::string inputs, body;
  for (int i = 0; i < 4; ++i) {
    inputs += fmt::format("w{0}: f32[3, 12], b{0}: f32[3], ", i);
    body += fmt::format(
        "t{0} = permute(w{0}, [1, 0])  p{0} = mul(x, t{0})  s{0} = sum(p{0}, [0], True)  "
        "y{0} = add(s{0}, b{0})\n",
        i);
  }
  const std::string text =
      fmt::format("graph({}x: f32[12, 1]) {{ {} return [y0, y1, y2, y3] }}", inputs, body);
  EXPECT_THAT(OpsByCost(text), testing::Contains("stack"));
  EXPECT_THAT(OpsByCost(text, {{"assume_fusion", "true"}}),
              testing::Not(testing::Contains("stack")));
}

TEST_F(UnequalTest, AfterAutogradMemoryIsBounded) {
  const std::string text =
      "graphopt 1 post_grad\n" + Siblings(8, "u: f32[128, 1],", "x{0}: f32[1, 128],",
                                          "wide{0} = mul(u, x{0})  y{0} = sum(wide{0}, [1], True)");
  ExpectMissed("needs-memory", text);
  Set("max_memory_growth", "10");
  EXPECT_EQ(Count("mul.Tensor", text), 1);
}

}  // namespace
}  // namespace graphopt
