// What eager PyTorch cannot show of the ops that move data: symbolic types, messages and effects.
#include <gmock/gmock.h>

#include "tests/ops/last_call.h"

namespace graphopt {
namespace {

using testing::HasSubstr;

TEST(MovementTest, InfersSymbolicTypes) {
  for (const auto& [inputs, call, expected] : std::initializer_list<Row>{
           {"x: f32[n, 8]", "view(x, [-1, 4])", "f32[2*n, 4]"},
           {"x: f32[n]", "view(x, [2, -1])", "f32[2, (n//2)]"},
           {"x: f32[b, s, 8]{16*s, 16, 1}", "flatten(x, 0, 1)", "f32[b*s, 8]{16, 1}"},
           {"x: f32[b, s, 8]{8, 8*b, 1}", "flatten(x, 0, 1)", "f32[b*s, 8]"},
           {"x: f32[b, s]", "t(x)", "f32[s, b]{1, s}"},
           {"x: f32[b, 1, s]", "squeeze(x)", "f32[b, s]"},
           {"x: f32[1, s]", "expand(x, [size(s), -1])", "f32[s, s]{0, 1}"},
           {"x: f32[s, 8]", "slice(x, 0, 1, -1)", "f32[s - 2, 8]"},
           {"x: f32[n, 8]", "slice(x, 0, 1)", "f32[max(0, n - 1), 8]"},
           {"x: f32[n, 8]", "slice(x, 0, 0, 9223372036854775807)", "f32[n, 8]"},
           {"x: f32[s, 8]", "operator.getitem(x, (None, ..., -1))", "f32[1, s]{8*s, 8}"},
           {"x: f32[s], y0: f32[2*s]", "chunk(y0, 2)", "f32[s]; f32[s]"},
           {"x: f32[s]", "split(x, [1, size(s - 1)])", "f32[1]; f32[s - 1]"},
           {"x: f32[n, 8], z: f16[3, 8]", "cat([x, z, x])", "f32[2*n + 3, 8]"},
           {"x: f32[n, 8], z: f32[3, 8]", "stack([x, z], -1)", "f32[3, 8, 2]"},
           {"x: f32[s]", "arange(1, size(s))", "i64[s - 1]"},
           {"x: f32[b, s]", ".numel(x)", "int(b*s)"},
           {"k: int(s)", "operator.mul(k, 2)", "int(2*s)"},
           {"k: int", "operator.mul(k, 2)", "int"},
           {"k: int(s)", "operator.truediv(k, 2)", "float"},
           {"x: f32[4, 8], k: int", "select(x, 0, k)", "f32[8]"},
           {"x: f32[4, 8]{1, 4} grad", "reshape(x, [32]) @no_grad", "f32[32]"},
           {"x: f32[4, 8] grad", "reshape(x, [32]) @no_grad", "f32[32] grad"},
       }) {
    EXPECT_EQ(LastCall(inputs, call).types(), expected) << call;
  }
}

TEST(MovementTest, GivesUpWhereTheTypeDependsOnASize) {
  for (const std::string_view call :
       {"squeeze(x)", "unbind(x)", "split(x, 2)", "chunk(x, 2)", "expand(x, [4, 8])",
        "slice(x, 0, size(n - 4))", "operator.getitem(x, mask)"}) {
    EXPECT_EQ(LastCall("x: f32[n, 8], mask: bool[n]", call).types(), "unknown") << call;
  }
  EXPECT_EQ(LastCall("x: f32[1000000000000]", "unbind(x)").types(), "unknown");
}

TEST(MovementTest, NamesTheCauseOfAnError) {
  for (const auto& [inputs, call, expected] : std::initializer_list<Row>{
           {"x: f32[4, 8]", "view(x, [5, -1])", "no size fits in place of -1"},
           {"x: f32[4, 8]{1, 4}", "view(x, [32])", "use reshape"},
           {"x: f32[s, 8]", "reshape(x, [size(s), 4])", "the numbers of elements differ"},
           {"x: f32[4, 8]", "permute(x, [0, 0])", "axis 0 is given twice"},
           {"x: f32[4, 8]", "unsqueeze(x, 3)", "it must be from -3 to 2"},
           {"x: f32[4, 8]", "select(x, 0, -5)", "index -5 is out of range"},
           {"x: f32[s]", "split(x, [1, size(s)])", "add up to s + 1"},
           {"x: f32[n, 8], z: f32[n, 4]", "cat([x, z])", "whose axis 1 has length 8"},
           {"x: f32[4]", "cat([])", "empty"},
           {"x: f32[4]", "operator.getitem(x, (0, 0))", "too many indices"},
       }) {
    EXPECT_THAT([&] { LastCall(inputs, call); },
                testing::ThrowsMessage<Invalid>(HasSubstr(expected)))
        << call;
  }
}

constexpr std::string_view kOperands = "x: f32[4, 8], t: f32[4, 8]{1, 4} grad, i: i64[2], k: i64[]";

TEST(MovementTest, KnowsWhichResultsMayAlias) {
  for (const std::string_view call :
       {".float(x)", "type_as(x, t)", "reshape(t, [32])", "contiguous(t)", "_unsafe_view(x, [32])",
        "operator.getitem(x, 0)", "operator.getitem(x, k)"}) {
    EXPECT_EQ(LastCall(kOperands, call).effects(), Effects{.aliases = {0}}) << call;
  }
  for (const std::string_view call :
       {".half(x)", ".to(x, torch.float32, copy=True)", R"(.to(x, "cuda"))", "clone(x)",
        "operator.getitem(x, i)", "operator.getitem(x, (0, [1, 2]))",
        "_assert_tensor_metadata(x)"}) {
    EXPECT_EQ(LastCall(kOperands, call).effects(), Effects{}) << call;
  }
}

TEST(MovementTest, KnowsWritesAndBarriers) {
  EXPECT_EQ(LastCall(kOperands, "operator.setitem(x, i, t)").effects(), Effects{.writes = {0}});
  EXPECT_TRUE(LastCall(kOperands, "rand_like(x)").effects().random);
  EXPECT_TRUE(LastCall(kOperands, R"(_assert_scalar(True, "message"))").effects().ordered);
  for (const std::string_view call :
       {"detach_(t)", "as_strided(x, [2], [1], 0)", "as_strided(x, [2], [999])",
        "torch._C._set_grad_enabled(False)"}) {
    EXPECT_TRUE(LastCall(kOperands, call).effects().barrier) << call;
  }
  EXPECT_EQ(LastCall(kOperands, "as_strided(x, [2], [1])").effects(), Effects{.aliases = {0}});
  EXPECT_TRUE(LastCall("u: unknown", "operator.getitem(u, 0)").effects().barrier);
}

TEST(MovementTest, OnlyDataThatStayFloatsBearRounding) {
  EXPECT_TRUE(LastCall(kOperands, ".half(x)").bears_rounding("self"));
  EXPECT_TRUE(LastCall(kOperands, "index_select(x, 0, i)").bears_rounding("self"));
  EXPECT_FALSE(LastCall(kOperands, "index_select(x, 0, i)").bears_rounding("index"));
  EXPECT_FALSE(LastCall(kOperands, ".long(x)").bears_rounding("self"));
}

TEST(MovementTest, KnowsNoOps) {
  for (const std::string_view call :
       {".float(x)", "contiguous(x)", "clone(x)", "detach(x)", "view(x, [-1, 8])",
        "expand(x, [-1, 8])", "slice(x, 1, -8, 100)", "permute(x, [-2, 1])"}) {
    EXPECT_TRUE(LastCall(kOperands, call).is_no_op()) << call;
  }
  for (const std::string_view call :
       {".half(x)", "contiguous(t)", "detach(t)", "view(x, [8, 4])", "expand(x, [1, 4, 8])",
        "slice(x, 1, 0, 8, 2)", "permute(x, [1, 0])"}) {
    EXPECT_FALSE(LastCall(kOperands, call).is_no_op()) << call;
  }
}

}  // namespace
}  // namespace graphopt
