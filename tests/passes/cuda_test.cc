// Rewrites of graphs on a GPU, whose values only the evaluator can give. tests/null_gpu runs them.
#include "api/job.h"
#include "backends/backend.h"
#include "eval/check.h"
#include "passes/passes.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

Module Train(std::string_view text, Assignments assignments = {}) {
  Module module = Parse(text);
  assignments.insert(assignments.end(), {{"training", "true"}, {"verify_each", "true"}});
  RunJob(module, BuiltInCatalog(), Configure(BuiltInPasses(), assignments));
  return module;
}

void ExpectEqualGradients(const Module& expected, const Module& actual, size_t compared) {
  const Comparison verdict = Compare(OpTable::BuiltIn(), expected, actual, Numerics::kReassociating,
                                     /*seed=*/0, GradientLayouts::kFree);
  EXPECT_THAT(verdict.differences, IsEmpty());
  EXPECT_THAT(verdict.unchecked, IsEmpty());
  EXPECT_EQ(verdict.compared, compared);
}

TEST(CudaTest, FusedAttentionHasTheGradientsOfProductsAndASoftmax) {
  struct Case {
    std::string_view query, key, mask, others, kernel;
  };
  for (const auto& [query, key, mask, others, kernel] : std::vector<Case>{
           {"f16[2, 4, 3, 8]", "f16[2, 2, 3, 8]", "", "is_causal=True, enable_gqa=True", "flash"},
           {"f16[2, 3, 5]", "f16[2, 4, 5]", "", "None", "flash"},
           {"f16[1, 2, 3, 8]", "f16[1, 2, 5, 8]", "", "is_causal=True", "efficient"},
           {"f32[2, 4, 3, 4]", "f32[2, 2, 5, 4]", "", "enable_gqa=True, scale=0.3", "efficient"},
           {"f32[2, 2, n, 4]", "f32[2, 1, s, 4]", ", m: bool[n, s] on cuda:0", "m", "efficient"},
           {"f32[2, 3, 4]", "f32[2, 5, 4]", ", m: f32[3, 5] on cuda:0 grad", "m", "efficient"}}) {
    const std::string text = fmt::format(
        R"(graph(q: {0} on cuda:0 grad, k: {1} on cuda:0 grad, v: {1} on cuda:0 grad{2}) {{
          a = scaled_dot_product_attention(q, k, v, {3})  y = sum(a, [0])  return y }})",
        query, key, mask, others);
    SCOPED_TRACE(text);
    const Module fused = Train(text);
    const Module stepwise =
        Train(text, {{"target", "{base: sm_90, assumed: {has_fused_attention: false}}"}});
    EXPECT_THAT(OpsOf(fused.backward->graph), Contains(HasSubstr(std::string(kernel))));
    EXPECT_THAT(OpsOf(stepwise.backward->graph), Contains("_softmax_backward_data"));
    ExpectEqualGradients(stepwise, fused, mask.ends_with("grad") ? 5 : 4);
  }
}

TEST(CudaTest, CudnnsAttentionHasTheGradientsOfTheOtherKernels) {
  const auto attend = [](std::string_view call) {
    return Train(fmt::format(
        "graph(q: f16[2, 2, 3, 8] on cuda:0 grad) {{ k = sin(q)  {}  return y }}", call));
  };
  ExpectEqualGradients(attend("y = scaled_dot_product_attention(q, k, q, is_causal=True)"),
                       attend("y, a, b, c, d, e, f, g, h = aten._scaled_dot_product_cudnn_attention"
                              "(q, k, q, None, True, 0.0, True)"),
                       2);
}

TEST(CudaTest, FusedRmsNormHasTheGradientsOfItsFormula) {
  const auto normalize = [](std::string_view body) {
    return Train(fmt::format(
        "graph(x: f32[3, 2, 4] on cuda:0 grad, w: f32[2, 4] on cuda:0 grad) {{ {}  return y }}",
        body));
  };
  const Module fused = normalize("y = rms_norm(x, [2, 4], w, 0.1)");
  EXPECT_THAT(OpsOf(fused.backward->graph), Contains("_fused_rms_norm_backward"));
  ExpectEqualGradients(normalize("s = mul(x, x)  m = mean(s, [1, 2], True)  p = add(m, 0.1)  "
                                 "r = rsqrt(p)  h = mul(x, r)  y = mul(h, w)"),
                       fused, 3);
}

TEST(CudaTest, AttentionWithDropoutIsNotRepeatedOnRoundedOperands) {
  const auto repeats = [](double p) {
    const Module module =
        Train(fmt::format(R"(graph(x: bf16[1, 2, 4, 8] on cuda:0 grad) {{ q = cumsum(x, 2)
          a = scaled_dot_product_attention(q, q, q, None, {})  y = neg(a)  return y }})",
                          p),
              {{"activation_quantization.size_in_mb", "0"},
               {"activation_quantization.repeat_attention", "true"}});
    return std::ranges::count(OpsOf(module.backward->graph), "_scaled_dot_product_flash_attention");
  };
  EXPECT_EQ(repeats(0), 1);
  EXPECT_EQ(repeats(0.5), 0);
}

TEST(CudaTest, AFileMayGiveAKernelsOwnStateOtherTypes) {
  EXPECT_EQ(ErrorOf(R"(graph(q: f32[1, 2, 4, 8] on cuda:0) {
    r: (f32[1, 2, 4, 8] on cuda:0, f32[1, 2, 4] on cuda:0, i64[], i64[]) =
        aten._scaled_dot_product_efficient_attention(q, q, q, None, True)
    return r })"),
            "accepted");
}

struct CudaBatchTest : RewriteTest {
  CudaBatchTest() : RewriteTest("batch,cleanup") {}

  ptrdiff_t Count(const std::string& op, std::string_view text) {
    return std::ranges::count(OpsOf(Optimize(text).graph), op);
  }
  // `call` makes y{0} of x{0} and w{0}.
  static std::string Twice(std::string_view x, std::string_view w, std::string_view call) {
    return fmt::format(
        "graph(x0: {0} on cuda:0, x1: {0} on cuda:0, w0: {1} on cuda:0, w1: {1} on cuda:0) {{ "
        "{2}  {3}  y = add(y0, y1)  return y }}",
        x, w, fmt::format(fmt::runtime(call), 0), fmt::format(fmt::runtime(call), 1));
  }
};

TEST_F(CudaBatchTest, BatchesAttentionAndItsKernels) {
  for (const char* x : {"bf16[2, 2, 3, 8]", "bf16[2, 2, 3, 8]{48, 8, 16, 1}", "f32[2, 3, 8]",
                        "f32[3, 8]", "f64[2, 2, 3, 8]"}) {
    for (const char* call : {"y{0} = scaled_dot_product_attention(x{0}, x{0}, x{0})",
                             "y{0} = scaled_dot_product_attention(x{0}, x{0}, x{0}, w{0})"}) {
      EXPECT_EQ(Count("scaled_dot_product_attention", Twice(x, "bool[3, 3]", call)), 1)
          << x << call;
    }
  }
  EXPECT_EQ(Count("_scaled_dot_product_efficient_attention",
                  Twice("f32[2, 2, 3, 8]", "f32[2, 2, 3, 3]{48, 24, 8, 1}",
                        "y{0}, l{0}, s{0}, o{0} = aten._scaled_dot_product_efficient_attention"
                        "(x{0}, x{0}, x{0}, w{0}, False)")),
            1);
}

TEST_F(CudaBatchTest, BatchesRmsNormAndItsKernel) {
  EXPECT_EQ(Count("rms_norm", Twice("bf16[3, 8]", "bf16[8]",
                                    "y{0} = rms_norm(x{0}, [8], w{0}) @autocast(bf16)")),
            1);
  EXPECT_EQ(Count("_fused_rms_norm", Twice("bf16[3, 8]", "bf16[8]",
                                           "y{0}, r{0} = _fused_rms_norm(x{0}, [8], w{0}, None)")),
            1);
}

TEST_F(CudaBatchTest, WidensAlignedProductsApartFromOthers) {
  const auto products = [&](std::string_view device, std::string_view dtype) {
    return Count("mm", fmt::format(R"(
      graph(x: {1}[3, 8] on {0}, u: {1}[8, 16] on {0}, v: {1}[8, 8] on {0}, w: {1}[8, 4] on {0}) {{
        a = mm(x, u)  b = mm(x, v)  c = mm(x, w)  return a, b, c }})",
                                   device, dtype));
  };
  EXPECT_EQ(products("cuda:0", "bf16"), 2);
  EXPECT_EQ(products("cuda:0", "f32"), 1);
  EXPECT_EQ(products("cpu", "bf16"), 1);
}

TEST_F(CudaBatchTest, HoldsTheTablesOffsetsAsConstants) {
  const auto ops =
      OpsOf(Optimize(Twice("i64[3]", "f32[5, 4]", "y{0} = embedding(w{0}, x{0})")).graph);
  EXPECT_EQ(std::ranges::count(ops, "embedding"), 1);
  EXPECT_THAT(ops, Not(Contains("torch.tensor")));
}

TEST(CudaTest, AProductIsPricedAtItsDtypesRate) {
  const auto teraflops = [](std::string_view dtype, std::string_view mode, Host host,
                            const std::string& target = "sm_90") {
    const Module module = Parse(fmt::format(
        "graph(x: {}[65536, 65536] on cuda:0) {{ y = mm(x, x) {}  return y }}", dtype, mode));
    const Cost cost = EagerBackend(*LoadTarget(target), host)
                          .Price(module.graph, module.graph.previous(module.graph.last()));
    return cost.flops / cost.seconds / 1e12;
  };
  EXPECT_NEAR(teraflops("bf16", "", {}), 989, 30);
  EXPECT_NEAR(teraflops("f32", "@autocast(bf16)", {}), 989, 30);
  EXPECT_NEAR(teraflops("f32", "", {}), 67, 1);
  EXPECT_NEAR(teraflops("f32", "", {.allows_tf32 = true}), 494, 10);
  EXPECT_NEAR(teraflops("f32", "", {}, "{base: sm_90, assumed: {float32_flops_per_second: 0}}"),
              989, 30);
}

}  // namespace
}  // namespace graphopt
