// What eager PyTorch cannot show of the arithmetic ops: symbolic types, GPUs, effects and costs.
#include <gmock/gmock.h>

#include "tests/ops/last_call.h"

namespace graphopt {
namespace {

using testing::HasSubstr;

std::string MatmulOf(std::string_view a, std::string_view b) {
  return LastCall(fmt::format("x: f32[{}], z: f32[{}]", a, b), "operator.matmul(x, z)").types();
}

TEST(MatmulTest, InfersShapes) {
  for (const auto& [a, b, expected] : std::initializer_list<Row>{
           {"4", "4", "f32[]"},
           {"4", "4, 5", "f32[5]"},
           {"3, 4", "4", "f32[3]"},
           {"3, 4", "4, 5", "f32[3, 5]"},
           {"4", "2, 4, 5", "f32[2, 5]"},
           {"2, 3, 4", "4", "f32[2, 3]"},
           {"2, 3, 4", "4, 5", "f32[2, 3, 5]"},
           {"3, 4", "2, 4, 5", "f32[2, 3, 5]"},
           {"7, 1, 3, 4", "2, 4, 5", "f32[7, 2, 3, 5]"},
           {"3, 0", "0, 5", "f32[3, 5]"},
           {"0, 3, 4", "1, 4, 5", "f32[0, 3, 5]"},
           {"n, s, b", "b, 5", "f32[n, s, 5]"},
           {"3, n", "4, 5", "f32[3, 5]"},
           {"n, 3, 4", "2, 4, 5", "f32[2, 3, 5]"},
           {"n, 3, 4", "m, 4, 5", "unknown"},
       }) {
    EXPECT_EQ(MatmulOf(a, b), expected) << a << " @ " << b;
  }
}

TEST(MatmulTest, RefusesShapes) {
  for (const Row& row : std::initializer_list<Row>{
           {"", "", "at least one axis"},
           {"", "4", "at least one axis"},
           {"3, 4", "", "at least one axis"},
           {"3", "4", "sizes 3 and 4 differ"},
           {"3", "4, 5", "sizes 3 and 4 differ"},
           {"3, 4", "3", "sizes 4 and 3 differ"},
           {"3", "2, 4, 5", "sizes 3 and 4 differ"},
           {"2, 3, 4", "3", "sizes 4 and 3 differ"},
           {"3, 4", "5, 6", "sizes 4 and 5 differ"},
           {"2, 3, 4", "5, 6", "sizes 4 and 5 differ"},
           {"3, 4", "2, 5, 6", "sizes 4 and 5 differ"},
           {"2, 3, 4", "2, 5, 6", "sizes 4 and 5 differ"},
           {"1", "4", "sizes 1 and 4 differ"},
           {"3, 1", "4, 5", "sizes 1 and 4 differ"},
           {"3, 4", "1, 5", "sizes 4 and 1 differ"},
           {"2, 3, 4", "3, 4, 5", "do not broadcast"},
           {"2, 7, 3, 4", "2, 4, 5", "do not broadcast"},
           {"0, 3, 4", "2, 4, 5", "do not broadcast"},
           {"3, s", "s + 1, 5", "sizes s and s + 1 differ"},
       }) {
    EXPECT_THAT([&] { MatmulOf(row.inputs, row.call); },
                testing::ThrowsMessage<Invalid>(HasSubstr(row.expected)))
        << row.inputs << " @ " << row.call;
  }
}

TEST(ArithmeticTest, InfersSymbolicTypes) {
  for (const auto& [inputs, call, expected] : std::initializer_list<Row>{
           {"x: f32[n, 1], z: f32[m]", "operator.add(x, z)", "f32[n, m]"},
           {"x: f32[n], z: f32[s]", "operator.add(x, z)", "f32[s]"},
           {"x: f32[n], z: f32[m]", "operator.add(x, z)", "unknown"},
           {"x: f32[n, m]{1, n}, z: f32[m]", "operator.mul(x, z)", "f32[n, m]{1, n}"},
           {"x: f32[n, 8]{24, 1}", "relu(x)", "f32[n, 8]"},
           {"x: i32[n]", "operator.mul(x, size(n))", "i32[n]"},
           {"x: f32[n, s, 8]", "torch.sum(x, 1, True)", "f32[n, 1, 8]"},
           {"x: f32[n, s, 8], w: f32[4, 8]", "linear(x, w)", "f32[n, s, 4]"},
           {"x: f32[n, s]", "native_layer_norm(x, [size(s)], None, None, 0.1)",
            "f32[n, s]; f32[n, 1]; f32[n, 1]"},
           {"x: f32[n, 3, 2*s], w: f32[4, 3, 3]", "conv1d(x, w, None, 2, 1)", "f32[n, 4, s]"},
           {"x: f32[b, 3, 2*s, 8]{48*s, 1, 24, 3}", "max_pool2d(x, 2)",
            "f32[b, 3, s, 4]{12*s, 1, 12, 3}"},
           {"q: f32[b, 2, s, 8]{16*s, 8, 16, 1}", "scaled_dot_product_attention(q, q, q)",
            "f32[b, 2, s, 8]{16*s, 8, 16, 1}"},
           {"x: f32[n, s, 4], z: f32[n, 4]", R"(einsum("nsk,nk->ns", [x, z]))", "f32[n, s]"},
       }) {
    EXPECT_EQ(LastCall(inputs, call).types(), expected) << call;
  }
}

TEST(ArithmeticTest, InfersTypesOnGpus) {
  constexpr std::string_view kInputs = "x: bf16[2, 2, 4, 8] on cuda:0, k: f32[], v: bf16[8]";
  EXPECT_EQ(LastCall(kInputs, "operator.mul(k, x)").types(), "bf16[2, 2, 4, 8] on cuda:0");
  EXPECT_EQ(LastCall(kInputs, "native_layer_norm(x, [4, 8], None, None, 0.1)").types(),
            "bf16[2, 2, 4, 8] on cuda:0; f32[2, 2, 1, 1] on cuda:0; f32[2, 2, 1, 1] on cuda:0");
  EXPECT_EQ(LastCall(kInputs, "scaled_dot_product_attention(x, x, x)").types(),
            "bf16[2, 2, 4, 8] on cuda:0");
  EXPECT_EQ(
      LastCall("x: f32[2, 2, 4, 8] on cuda:0", "scaled_dot_product_attention(x, x, x)").types(),
      "f32[2, 2, 4, 8]{64, 8, 16, 1} on cuda:0");
  EXPECT_EQ(LastCall("x: f32[2, 2, 4, 8] on mps", "scaled_dot_product_attention(x, x, x)").types(),
            "unknown");
  EXPECT_THAT([&] { LastCall(kInputs, "operator.mul(v, x)"); },
              testing::ThrowsMessage<Invalid>(HasSubstr("both cuda:0 and cpu")));
}

constexpr std::string_view kOperands =
    "x: f32[4, 8], m: f32[8], v: f32[8], i: i64[2], q: f32[1, 1, 4, 8], s: f32[2, 8, 4]";

TEST(ArithmeticTest, KnowsEffectsThatDependOnArguments) {
  const std::initializer_list<std::pair<std::string_view, Effects>> rows = {
      {"F.relu(x)", {}},
      {"F.relu(x, True)", {.writes = {0}, .aliases = {0}}},
      {"operator.iadd(x, m)", {.writes = {0}, .aliases = {0}}},
      {"operator.iadd(0, m)", {}},
      {"F.dropout(x)", {.random = true}},
      {"F.dropout(x, 0.0)", {.aliases = {0}}},
      {"F.dropout(x, training=False)", {.aliases = {0}}},
      {"F.dropout(x, inplace=True)", {.writes = {0}, .aliases = {0}, .random = true}},
      {"F.dropout(x, 0.0, inplace=True)", {.aliases = {0}}},
      {"native_dropout(x, 0.5, None)", {.random = true}},
      {"F.batch_norm(x, m, v)", {}},
      {"F.batch_norm(x, m, v, training=True)", {.writes = {1, 2}}},
      {"native_batch_norm(x, None, None, m, v, True, 0.1, 0.1)", {.writes = {1, 2}}},
      {"_native_batch_norm_legit_functional(x, None, None, m, v, True, 0.1, 0.1)", {}},
      {"F.instance_norm(s, m, v)", {.writes = {1, 2}}},
      {"F.embedding(i, x)", {}},
      {"F.embedding(i, x, max_norm=1.0)", {.writes = {1}}},
      {"scaled_dot_product_attention(q, q, q)", {}},
      {"scaled_dot_product_attention(q, q, q, None, 0.1)", {.random = true}},
      {R"(einsum("ij->ji", [x]))", {.aliases = {0}}},
  };
  for (const auto& [call, expected] : rows) {
    EXPECT_EQ(LastCall(kOperands, call).effects(), expected) << call;
  }
}

TEST(ArithmeticTest, OnlyBitExactIdentitiesAreNoOps) {
  for (const std::string_view call :
       {"operator.mul(1, x)", "operator.truediv(x, 1.0)", "operator.sub(x, 0)",
        "operator.add(i, 0)", "operator.pow(x, 1)", "F.dropout(x, 0.0)"}) {
    EXPECT_TRUE(LastCall(kOperands, call).is_no_op()) << call;
  }
  for (const std::string_view call :
       {"operator.mul(i, 1.0)", "operator.truediv(i, 1)", "operator.add(x, 0)",
        "operator.sub(x, -0.0)", "operator.sub(0, x)", "torch.sub(x, 0, alpha=-1)",
        "F.dropout(x)"}) {
    EXPECT_FALSE(LastCall(kOperands, call).is_no_op()) << call;
  }
}

TEST(ArithmeticTest, DivisorsAndComparandsBearNoRounding) {
  EXPECT_TRUE(LastCall(kOperands, "operator.truediv(x, m)").bears_rounding("self"));
  EXPECT_FALSE(LastCall(kOperands, "operator.truediv(x, m)").bears_rounding("other"));
  EXPECT_TRUE(LastCall(kOperands, "operator.pow(x, 3)").bears_rounding("self"));
  EXPECT_FALSE(LastCall(kOperands, "operator.pow(x, -0.5)").bears_rounding("self"));
  EXPECT_FALSE(LastCall(kOperands, "operator.eq(x, m)").bears_rounding("self"));
}

}  // namespace
}  // namespace graphopt
