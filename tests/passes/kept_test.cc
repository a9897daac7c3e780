// What all rewrites keep: storage offsets, the tensors that autograd saves, and errors on sizes.
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

struct KeptTest : RewriteTest {
  KeptTest() : RewriteTest("cleanup") {}
};

TEST_F(KeptTest, ACopyStaysOnlyIfAnUnknownOpSeesItsOffset) {
  AllowUnchecked();
  const auto graph = [](std::string_view seen) {
    return fmt::format(R"(graph(x: f32[9]) {{
      s = slice(x, 0, 1)  c = clone(s)  v = unsqueeze(c, 0)  t = tanh(v)
      y: f32[1, 8] = lib.f({}) @pure
      return y, t
    }})",
                       seen);
  };
  ExpectMissed("copy-observable", graph("v"));
  ExpectOps(graph("x"), {"slice.Tensor", "unsqueeze", "tanh", "lib.f"});
}

TEST_F(KeptTest, ACopyStaysBeforeDropoutOnAGpuWhereAlignmentShapesTheMask) {
  const auto graph = [](std::string_view device) {
    return fmt::format(R"(graph(x: f32[9]{}) {{
      s = slice(x, 0, 1)  c = clone(s)  y = dropout(c, 0.5, True)
      return y
    }})",
                       device);
  };
  ExpectMissed("copy-observable", graph(" on cuda:0"));
  ExpectOps(graph(""), {"slice.Tensor", "dropout"});
}

TEST_F(KeptTest, ACopyOfAnInputStaysOnlyIfAutogradSavesIt) {
  const auto graph = [](std::string_view op) {
    return fmt::format("graph(x: f32[4], w: f32[4] grad) {{ c = clone(x) y = {}(c, w) return y }}",
                       op);
  };
  ExpectMissed("copy-observable", graph("mul"));
  ExpectOps(graph("add"), {"add.Tensor"});
}

TEST_F(KeptTest, ARejoinedInputThatAutogradSavesIsStillCopied) {
  const char* graph = R"(graph(x: f32[4], w: f32[4] grad) {
    a, b = split(x, [1, 3], 0)  c = cat([a, b], 0)  y = mul(c, w)  return y
  })";
  ExpectOps(graph, {"clone", "mul.Tensor"});
  Set("assume_fusion", "true");
  ExpectMissed("copy-observable", graph);
}

TEST_F(KeptTest, BatchedGroupNormsSaveACopyOfStridedPiecesOfAnInput) {
  Set("passes", "batch,cleanup");
  EXPECT_THAT(OpsOf(Optimize(R"(graph(x: f32[2, 8], v: f32[4] grad, w: f32[4] grad) {
    a, b = split(x, [4, 4], 1)  p = group_norm(a, 2, v)  q = group_norm(b, 2, w)
    y = add(p, q)  return y
  })")
                        .graph),
              testing::IsSupersetOf({"clone", "group_norm"}));
}

TEST_F(KeptTest, ARemovedCallLeavesOneAssertionForWhatItChecked) {
  const char* graph = R"(graph(x: f32[n, 4]) {
    a = select(x, 0, 2)  b = select(x, 0, 2)  y = tanh(x)  return y
  })";
  ExpectOps(graph, {"operator.le", "_assert_scalar", "tanh"});
  Set("assume_torch_compile", "true");
  ExpectOps(graph, {"tanh"});
}

TEST_F(KeptTest, NothingIsAssertedThatIsProvedOrStillChecked) {
  ExpectOps("graph(x: f32[n, 4]) { a = select(x, 1, 2)  y = tanh(x)  return y }", {"tanh"});
  ExpectOps("graph(x: f32[n, 4]) { a = view(x, [-1, 8])  y = tanh(a)  return y }",
            {"reshape", "tanh"});
}

TEST_F(KeptTest, AnUnusedCallStaysIfItsCheckCannotBeAsserted) {
  ExpectUnchanged("graph(x: f32[n], z: f32[m]) { a = add(x, z)  y = tanh(x)  return y }");
}

}  // namespace
}  // namespace graphopt
