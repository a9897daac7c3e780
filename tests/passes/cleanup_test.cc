// Normalization, and the passes that only take away.
#include "formats/text.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::HasSubstr;

struct NormalizeTest : RewriteTest {
  NormalizeTest() : RewriteTest("normalize,remove_dead_code") {}

  // Every spelling must come out as the same text.
  void ExpectOneForm(std::string_view form, const std::vector<std::string>& spellings) {
    for (const std::string& spelling : spellings) {
      const std::string graph =
          fmt::format("graph(x: f32[n, 8], w: f32[n, 8]) {{ {}  return y }}", spelling);
      EXPECT_THAT(PrintText(Optimize(graph), History::kOmit),
                  HasSubstr(fmt::format(" = {}\n", form)))
          << spelling;
    }
  }
};

TEST_F(NormalizeTest, Joins) {
  ExpectOneForm(
      "aten.cat.default([x, w], 1)",
      {"y = torch.cat([x, w], 1)", "y = torch.concat((x, w), dim=-1)",
       "y = torch.concatenate([x, w], axis=1)", "y = torch.ops.aten.cat.default([x, w], -1)",
       "y = torch.cat(dim=1.0, tensors=[x, w])"});
  ExpectOneForm("aten.cat.default([x, w], 0)",
                {"y = torch.cat([x, w])", "y = torch.cat([x, w], -2)"});
  ExpectOneForm("aten.stack.default([x, w], 2)", {"y = torch.stack([x, w], axis=-1)"});
}

TEST_F(NormalizeTest, Splits) {
  ExpectOneForm("aten.split_with_sizes.default(x, [3, 3, 2], 1)",
                {"a, y, c = torch.split(x, 3, 1)", "a, y, c = .chunk(x, 3, dim=-1)",
                 "a, y, c = .split(x, (3, 3, 2), -1)",
                 "a, y, c = torch.split(x, split_size_or_sections=3, dim=1)"});
}

TEST_F(NormalizeTest, MethodsOperatorsAndDefaults) {
  ExpectOneForm("aten.add.Tensor(x, w)", {"y = operator.add(x, w)", "y = .add(x, w)",
                                          "y = torch.add(input=x, other=w, alpha=1)"});
  ExpectOneForm("aten.mul.Tensor(x, 2)", {"y = operator.mul(2, x)", "y = _operator.mul(x, 2)"});
  ExpectOneForm("aten.relu.default(x)",
                {"y = torch.nn.functional.relu(x, inplace=False)", "y = .relu(x)"});
  ExpectOneForm("aten.relu_.default(x)",
                {"y = torch.nn.functional.relu(x, inplace=True)", "y = .relu_(x)"});
  ExpectOneForm("aten.permute.default(x, [1, 0])",
                {"y = .t(x)", "y = .transpose(x, -1, 0)", "y = .permute(x, 1, -2)"});
}

TEST_F(NormalizeTest, SizeQueriesBecomeExpressions) {
  ExpectOneForm("aten.reshape.default(x, [size(2*n), 4])",
                {"rows = .size(x, 0)  more = operator.mul(rows, 2)  y = .view(x, more, 4)"});
}

TEST_F(NormalizeTest, ForgetsAShapeThatWasChangedInPlace) {
  AllowUnchecked();
  EXPECT_THAT(PrintText(Optimize(
                  "graph(x: f32[2, 3]) { u = .unsqueeze_(x, 0)  y = .sum(x, -1)  return y }")),
              HasSubstr("(u, -1)"));
}

TEST_F(NormalizeTest, LeavesArgumentsThatItDoesNotKnow) {
  AllowUnchecked();
  ExpectMissed("unknown-arguments",
               "graph(x: f32[4], o: f32[4]) { y = torch.add(x, x, out=o)  return y }");
}

TEST_F(NormalizeTest, KeepsNamesLocationsAndMetadata) {
  EXPECT_THAT(
      PrintText(
          Optimize(R"(graph(x: f32[2, 3]) { y = .t(x) @at("m.py", 7) @meta("[1]")  return y })"),
          History::kOmit),
      HasSubstr(
          R"(y: f32[3, 2]{1, 3} = aten.permute.default(x, [1, 0]) @at("m.py", 7) @meta("[1]"))"));
}

struct DeadCodeTest : RewriteTest {
  DeadCodeTest() : RewriteTest("remove_dead_code") {}
};

TEST_F(DeadCodeTest, RemovesAWholeDeadChain) {
  ExpectOps(
      "graph(x: f32[4]) { a = sin(x)  b, c = split(a, 2)  d = add(b, c)  y = exp(x)  return y }",
      {"exp"});
}

TEST_F(DeadCodeTest, KeepsWritesDrawsAndChecks) {
  ExpectUnchanged(R"(graph(x: f32[6, 4], mean: f32[4], var: f32[4], ids: i64[2]) {
    write = relu_(x)
    hidden_write = torch.nn.functional.batch_norm(x, mean, var, training=True)
    draw = dropout(x, 0.5, True)
    may_raise = embedding(x, ids)
    return x
  })");
}

TEST_F(DeadCodeTest, KeepsUnknownOps) {
  AllowUnchecked();
  ExpectUnchanged("graph(x: f32[4]) { a = lib.log(x)  b: f32[4] = lib.f(x) @pure  return x }");
}

struct NoOpTest : RewriteTest {
  NoOpTest() : RewriteTest("remove_no_ops") {}
};

TEST_F(NoOpTest, RemovesWhatChangesNothing) {
  ExpectOps(R"(graph(x: f32[n, 4]) {
    a = .to(x, torch.float32)
    b = dropout(a, 0.5, False)
    c = .contiguous(b)
    d = clone(c)
    e = detach(d)
    f = mul(e, 1)
    y = exp(f)
    return y
  })",
            {"exp"});
}

TEST_F(NoOpTest, KeepsACopyThatShows) {
  ExpectMissed("copy-observable", "graph(x: f32[4]) { y = clone(x)  return y }");
  ExpectMissed("copy-observable",
               "graph(x: f32[4]) { c = clone(x)  w = relu_(x)  y = exp(c)  return y }");
  ExpectMissed("copy-observable",
               "graph(x: f32[4]) { c = clone(x)  w = relu_(c)  y = exp(x)  return y }");
  ExpectMissed("strides-visible", R"(graph(x: f32[2, 3]{1, 2}) {
    c = clone(x, memory_format=memory_format("contiguous_format"))
    y = exp(c)
    return y
  })");
}

TEST_F(NoOpTest, KeepsACopyThatAnUnknownOpCouldTellApart) {
  AllowUnchecked();
  ExpectMissed("copy-observable",
               "graph(x: f32[4]) { c = clone(x)  u = lib.step()  y = exp(c)  return y }");
}

TEST_F(NoOpTest, KeepsWhatStopsAGradient) {
  ExpectUnchanged("graph(x: f32[4] grad) { d = detach(x)  y = exp(d)  return y }");
  ExpectMissed("stops-gradient",
               "graph(x: f32[4] grad) { a = alias(x) @no_grad  y = exp(a)  return y }");
}

TEST_F(NoOpTest, KeepsADetachOfWhatAWriteMadeDifferentiable) {
  ExpectUnchanged(R"(graph(x: f32[2, 4], w: f32[4] grad) {
    buffer = zeros_like(x)
    row = select(buffer, 0, 0)
    write = copy_(row, w)
    twice = mul(buffer, 2)
    stopped = detach(twice)
    y = exp(stopped)
    return y
  })");
}

TEST_F(NoOpTest, KeepsADetachOfAnUnknownOpsResult) {
  AllowUnchecked();
  ExpectUnchanged(
      "graph(x: f32[4] grad) { k: f32[4] = lib.f(x) @pure  d = detach(k)  y = exp(d)  return y }");
}

TEST_F(NoOpTest, KeepsAReturnedViewItsOwnTensor) {
  ExpectMissed("identity-observable", "graph(x: f32[4]) { y = alias(x)  return y }");
}

struct CommonSubexpressionTest : RewriteTest {
  CommonSubexpressionTest() : RewriteTest("merge_common_subexpressions") {}
};

TEST_F(CommonSubexpressionTest, MergesAcrossSpellingsAndDownAChain) {
  ExpectRewrite(R"(graph(s: f32[n, 2], u: f32[n, 3]) {
    a = torch.cat([s, u], 1)
    p = exp(a)
    b = torch.concat((s, u), axis=-1)
    q = .exp(b)
    y = add(p, q)
    return y
  })",
                "graph(s: f32[n, 2], u: f32[n, 3]) { a = cat([s, u], 1)  p = exp(a)  y = add(p, p) "
                " return y }");
}

TEST_F(CommonSubexpressionTest, TellsApartWhatOnlyLooksEqual) {
  ExpectUnchanged(
      "graph(x: f32[4]) { a = mul(x, 0.0)  b = mul(x, -0.0)  y = cat([a, b])  return y }");
  ExpectUnchanged("graph(x: i64[4]) { a = mul(x, 2)  b = mul(x, 2.0)  y = cat([a, b])  return y }");
  ExpectUnchanged(
      "graph(x: f32[4] grad) { a = exp(x)  b = exp(x) @no_grad  y = add(a, b)  return y }");
  ExpectUnchanged(
      "graph(x: f32[64]) { a = dropout(x, 0.5, True)  b = dropout(x, 0.5, True)  y = add(a, b)  "
      "return y }");
}

TEST_F(CommonSubexpressionTest, RespectsWritesAndOutputs) {
  ExpectMissed(
      "operand-written",
      "graph(x: f32[4]) { a = exp(x)  w = add_(x, 1)  b = exp(x)  y = sub(a, b)  return y }");
  ExpectMissed(
      "result-written",
      "graph(x: f32[4]) { a = exp(x)  b = exp(x)  w = mul_(b, 2)  y = sub(a, b)  return y }");
  ExpectMissed("both-returned", "graph(x: f32[4]) { a = exp(x)  b = exp(x)  return a, b }");
}

TEST_F(NoOpTest, KeepsACopyOfAnInputThatAutogradMaySave) {
  ExpectMissed("copy-observable",
               "graph(x: f32[4] grad, q: f32[4]) { c = clone(q)  y = mul(x, c)  return y }");
}

}  // namespace
}  // namespace graphopt
