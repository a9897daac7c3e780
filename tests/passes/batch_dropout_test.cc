#include <gmock/gmock.h>

#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::AllOf;
using testing::Contains;

struct BatchDropoutTest : RewriteTest {
  BatchDropoutTest() : RewriteTest("batch_dropout") {}

  // Four dropouts of `x`, with `between` after the second.
  static std::string Four(std::string_view type, std::string_view between = {}) {
    return fmt::format(R"(graph(x: {}) {{
      a = dropout(x, 0.5, True)  b = dropout(x, 0.5, True)  {}
      c = dropout(x, 0.5, True)  d = dropout(x, 0.5, True)  return a, b, c, d }})",
                       type, between);
  }
  int64_t CountDraws(const std::string& text) {
    return std::ranges::count(OpsOf(Optimize(text).graph), "dropout");
  }
};

TEST_F(BatchDropoutTest, SeparateResultsShareOneDraw) {
  ExpectRewrite(R"(graph(x: f32[n, 3] grad, y: f32[n, 3]) {
    a = dropout(x, 0.25, True)  b = dropout(y, 0.25, True)  return a, b })",
                R"(graph(x: f32[n, 3] grad, y: f32[n, 3]) {
    o = ones([2, size(n), 3], dtype=torch.float32, device=device("cpu"))
    m = dropout(o, 0.25, True)  u, v = unbind(m, 0)
    a = mul(x, u)  b = mul(y, v)  return a, b })");
}

TEST_F(BatchDropoutTest, SixteenBitsOnAGpuAreScaledInFloat32) {
  ExpectRewrite(R"(graph(x: bf16[3] on cuda:0 grad) {
    a = dropout(x, 0.2, True)  b = dropout(x, 0.2, True)  return a, b })",
                R"(graph(x: bf16[3] on cuda:0 grad) {
    o = ones([2, 3], dtype=torch.bfloat16, device=device("cuda:0"))
    m = dropout(o, 0.2, True)  u, v = unbind(m, 0)
    s = ne(u, 0)  a = native_dropout_backward(x, s, 1.25)
    t = ne(v, 0)  b = native_dropout_backward(x, t, 1.25)  return a, b })");
}

TEST_F(BatchDropoutTest, ShapesMayDifferAndADropoutMayBeInPlace) {
  const Module module = Optimize(R"(graph(x: f32[n, 3] grad, y: f32[5]) {
    a = dropout(x, 0.25, True)  b = dropout_(y, 0.25, True)  return a })");
  EXPECT_THAT(OpsOf(module.graph), AllOf(Contains("dropout").Times(1), Contains("mul_.Tensor"),
                                         Contains("split_with_sizes")));
  EXPECT_EQ(module.numerics, Numerics::kResampling);
}

TEST_F(BatchDropoutTest, DropoutsInSequenceOrOfOtherRatesOrDtypesKeepTheirMasks) {
  ExpectUnchanged(R"(graph(x: f32[8], y: f64[8]) {
    a = dropout(x, 0.5, True)  t = tanh(a)  b = dropout(t, 0.5, True)
    c = dropout(x, 0.25, True)  d = dropout(y, 0.5, True)  return b, c, d })");
}

TEST_F(BatchDropoutTest, AnOpThatMaySetTheSeedEndsAGroup) {
  Program program = Program::Parse(Four("f32[8]", "s: none = acme.reseed()")).value();
  ASSERT_TRUE(RunPasses(program, {{"passes", "batch_dropout"}, {"profit", "always"}}).ok());
  EXPECT_THAT(OpsOf(Parse(program.ToJson()).graph), Contains("dropout").Times(2));
}

TEST_F(BatchDropoutTest, OneDrawPaysForEnoughSmallMasks) {
  Set("profit", "estimate");
  EXPECT_EQ(CountDraws(Four("f32[8192]")), 1);
  ExpectMissed("unprofitable", Four("f32[16384]"));
  ExpectMissed("unprofitable", R"(graph(x: f32[8]) {
    a = dropout(x, 0.5, True)  b = dropout(x, 0.5, True)  return a, b })");
  Set("batch_dropout.any_size", "true");
  EXPECT_EQ(CountDraws(Four("f32[16384]")), 1);
}

// Once the cast is gone, the two look like siblings. That may be so in one grad mode only.
TEST_F(BatchDropoutTest, WhatLaterPassesExposeIsLeftAlone) {
  Program program = Program::Parse(R"(graph(x: f32[8]) {
    a = dropout(x, 0.5, True)  t = type_as(x, a)  b = dropout(t, 0.5, True)  return a, b })")
                        .value();
  ASSERT_TRUE(RunPasses(program, {{"until", "pre_grad"}, {"profit", "always"}}).ok());
  EXPECT_THAT(OpsOf(Parse(program.ToJson()).graph), Contains("dropout").Times(2));
}

}  // namespace
}  // namespace graphopt
