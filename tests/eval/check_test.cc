#include "eval/check.h"

#include <gmock/gmock.h>

#include "formats/text.h"

namespace graphopt {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Comparison Check(std::string_view expected, std::string_view actual,
                 Numerics numerics = Numerics::kBitExact) {
  const OpTable& ops = OpTable::BuiltIn();
  return Compare(ops, ParseText(expected, ops), ParseText(actual, ops), numerics, /*seed=*/0);
}

// Compares two bodies that take the same inputs.
Comparison Check(std::string_view inputs, std::string_view expected, std::string_view actual,
                 Numerics numerics = Numerics::kBitExact) {
  return Check(fmt::format("graph({}) {{ {} }}", inputs, expected),
               fmt::format("graph({}) {{ {} }}", inputs, actual), numerics);
}

void ExpectPass(const Comparison& verdict, size_t compared = 1) {
  EXPECT_THAT(verdict.differences, IsEmpty());
  EXPECT_THAT(verdict.unchecked, IsEmpty());
  EXPECT_EQ(verdict.compared, compared);
}

void ExpectDifference(const Comparison& verdict, const std::string& text) {
  EXPECT_THAT(verdict.differences, Contains(HasSubstr(text)));
}

TEST(CheckTest, PassesTheSameValuesByAnotherRoute) {
  ExpectPass(Check("x: f32[3, 4]", "a, b = split(x, 2, 1)  y = cat([a, b], 1)  return y",
                   "y = clone(x)  return y"));
}

TEST(CheckTest, NamesTheOutputTheElementAndBothValues) {
  const Comparison verdict = Check("x: f32[2, 3]", "y = ones([2, 3])  return x, y",
                                   "o = ones([2, 3])  y = tril(o, 1)  return x, y");
  EXPECT_THAT(verdict.differences, ElementsAre("output 1: element [0, 2] is 0, not 1"));
}

TEST(CheckTest, AllowsSubnormalNumbersTheirLastPlaces) {
  const auto against_zero = [](std::string_view value) {
    return Check("x: f32[2]", "y = full_like(x, 0.0)  return y",
                 fmt::format("y = full_like(x, {})  return y", value), Numerics::kReassociating);
  };
  ExpectPass(against_zero("3e-45"));
  ExpectDifference(against_zero("1e-38"), "not 0");
}

TEST(CheckTest, ExcusesNoLinearThatStaysWide) {
  ExpectDifference(Check("x: f32[16, 16], w: f32[16, 16]", "y = linear(x, w)  return y",
                         "t = linear(x, w)  y = mul(t, 1.1)  return y", Numerics::kLossy),
                   "output 0");
}

TEST(CheckTest, ComparesTypes) {
  const auto against_clone = [](std::string_view body) {
    return Check("x: f32[3, 3] grad", "y = clone(x)  return y", body);
  };
  ExpectDifference(against_clone("y = .double(x)  return y"), "is f64[3, 3]");
  ExpectDifference(against_clone("c = clone(x)  y = flatten(c)  return y"), "is f32[9]");
  ExpectDifference(against_clone("y = clone(x) @no_grad  return y"), "not f32[3, 3] grad");
  ExpectDifference(against_clone("t = t(x)  c = contiguous(t)  y = t(c)  return y"), "{1, 3}");
  ExpectDifference(against_clone("y = clone(x)  return [y]"), "nesting");
}

TEST(CheckTest, ComparesSignatures) {
  ExpectDifference(Check("graph(x: f32[2]) { return x }", "graph(x: f32[3]) { return x }"),
                   "input 'x' is f32[3], not f32[2]");
  ExpectDifference(
      Check("graph(x: f32[2]) { return x }", "graph(x: f32[2], y: f32[2]) { return x }"),
      "2 inputs");
  ExpectPass(Check("graph(x: f32[n]) { return x, size(n) }",
                   "graph(y: f32[m]) { s = .size(y, 0)  return y, s }"),
             2);
}

TEST(CheckTest, ComparesAliasing) {
  ExpectDifference(Check("x: f32[4]", "y = clone(x)  return y", "return x"),
                   "output 0 shares storage with input 'x'");
  ExpectDifference(
      Check("x: f32[4]", "a = exp(x)  b = exp(x)  return a, b", "a = exp(x)  return a, a"),
      "output 1 shares storage with output 0");
}

TEST(CheckTest, ComparesWrittenInputs) {
  constexpr std::string_view kWrites = "r = select(x, 0, 1)  z = zero_(r)  return None";
  ExpectPass(Check("x: f32[2, 2]", kWrites, "z = operator.setitem(x, 1, 0)  return None"));
  ExpectDifference(Check("x: f32[2, 2]", kWrites, "return None"), "input 'x': element [1, 0]");
}

TEST(CheckTest, OverlapsTheMembersOfAnAliasGroup) {
  constexpr std::string_view kReadFirst = "y = clone(b)  z = zero_(a)  return y";
  constexpr std::string_view kWriteFirst = "z = zero_(a)  y = clone(b)  return y";
  ExpectPass(Check("a: f32[2], b: f32[4]", kReadFirst, kWriteFirst), 2);
  ExpectDifference(
      Check(R"(a: f32[2] @alias_group("g"), b: f32[4] @alias_group("g"))", kReadFirst, kWriteFirst),
      "output 0");
}

TEST(CheckTest, RunsASymbolicGraphAtASecondSize) {
  ExpectDifference(
      Check("x: f32[n]", "y = clone(x)  return y", "s = slice(x, 0, 0, 6)  y = clone(s)  return y"),
      "with n = 7, output 0 is f32[6], not f32[7]");
}

TEST(CheckTest, SkipsSizesThatTheFirstGraphRefuses) {
  ExpectDifference(Check("x: f32[n]", "y = view(x, [-1, 2])  return y",
                         "y = view(x, [3, -1])  v = view(y, [3, 2])  return v"),
                   "with n = 12");
}

TEST(CheckTest, ToleratesAnotherOrderOfSumsOnlyIfAsked) {
  for (const std::string_view dtype : {"f32", "f16", "bf16"}) {
    const std::string inputs = fmt::format("a: {0}[64], b: {0}[64], c: {0}[64]", dtype);
    constexpr std::string_view kLeft = "s = add(a, b)  t = add(s, c)  y = .double(t)  return y";
    constexpr std::string_view kRight = "s = add(b, c)  t = add(a, s)  y = .double(t)  return y";
    ExpectDifference(Check(inputs, kLeft, kRight), "output 0");
    ExpectPass(Check(inputs, kLeft, kRight, Numerics::kReassociating));
  }
}

TEST(CheckTest, CatchesASwappedSiblingInEveryClass) {
  for (const Numerics numerics : {Numerics::kReassociating, Numerics::kLossy}) {
    ExpectDifference(Check("x: bf16[4, 64], u: bf16[8, 64], v: bf16[8, 64]",
                           "a = linear(x, u)  y = sigmoid(a)  b = linear(x, v)  return y",
                           "a = linear(x, v)  y = sigmoid(a)  return y", numerics),
                     "output 0");
  }
}

TEST(CheckTest, HugeConstantsExcuseNothing) {
  ExpectDifference(
      Check("x: f32[8, 8], y: f32[8, 8]", "f = full([2, 8], -1e30)  z = cat([x, f])  return z",
            "f = full([2, 8], -1e30)  z = cat([y, f])  return z", Numerics::kReassociating),
      "output 0");
}

TEST(CheckTest, JudgesASumByItsTerms) {
  ExpectPass(Check("x: f32[4, 32]",
                   "m = mean(x, [1], True)  c = sub(x, m)  y = sum(c, [1])  return y",
                   "y = zeros([4])  return y", Numerics::kReassociating));
}

TEST(CheckTest, LeavesAResultThatIsAllRoundingUnchecked) {
  constexpr std::string_view kInputs = "a: f32[64], b: f32[64], c: f32[64]";
  constexpr std::string_view kSums = "s = add(a, b)  t = add(s, c)  u = add(b, c)  v = add(a, u)  ";
  const std::string rounding = fmt::format("{}y = sub(t, v)  return y", kSums);
  const Comparison verdict = Check(
      kInputs, rounding, fmt::format("{}y = sub(v, t)  return y", kSums), Numerics::kReassociating);
  EXPECT_THAT(verdict.differences, IsEmpty());
  EXPECT_THAT(verdict.unchecked, ElementsAre(HasSubstr("output 0: rounding alone")));
  ExpectDifference(
      Check(kInputs, rounding, "y = mul(a, 0.001)  return y", Numerics::kReassociating),
      "output 0");
  ExpectDifference(
      Check(kInputs, rounding, "l = log(a)  y = mul(l, 0)  return y", Numerics::kReassociating),
      "output 0");
}

TEST(CheckTest, KnowsThatTheTermsOfInputsMayCancel) {
  const std::string rest = "z = select(y, 0, 11821)  return z";  // Where they do.
  const Comparison verdict =
      Check("a: f32[20000], b: f32[20000], c: f32[20000]", "y = addcmul(c, a, b)  " + rest,
            "p = mul(a, b)  y = add(c, p)  " + rest, Numerics::kReassociating);
  EXPECT_THAT(verdict.differences, IsEmpty());
  EXPECT_THAT(verdict.unchecked, ElementsAre(HasSubstr("rounding alone")));
}

TEST(CheckTest, KeepsADeepHalfPrecisionChainFinite) {
  std::string inputs = "h0: f16[2, 64]", body;
  for (int i = 0; i < 24; ++i) {
    inputs += fmt::format(", w{}: f16[64, 64]", i);
    body += fmt::format("t{0} = t(w{0})  h{1} = mm(h{0}, t{0})  ", i, i + 1);
  }
  ExpectPass(Check(inputs, body + "return h24", body + "return h24"));
}

TEST(CheckTest, MakesValidIndicesAndVariances) {
  constexpr std::string_view kBody =
      "e = F.embedding(ids, table)  s = add(variance, 1e-5)  r = rsqrt(s)  m = sum(r)  return e, m";
  ExpectPass(Check("table: f32[3, 16], ids: i64[40], variance: f32[40]", kBody, kBody), 2);
}

TEST(CheckTest, ResamplingFreesMasksButNotRatesOrCounts) {
  constexpr std::string_view kInputs = "x: f32[2, 32]";
  constexpr std::string_view kEach =
      "a, b = unbind(x)  q = dropout(b, 0.5, True)  p = dropout(a, 0.5, True)  y = stack([p, q])  "
      "return y";
  constexpr std::string_view kBoth = "y = dropout(x, 0.5, True)  return y";
  ExpectPass(Check(kInputs, kEach, kEach));
  ExpectDifference(Check(kInputs, kEach, kBoth), "output 0");
  ExpectPass(Check(kInputs, kEach, kBoth, Numerics::kResampling));
  ExpectDifference(Check(kInputs, kEach, "y = mul(x, 2)  return y", Numerics::kResampling),
                   "dropouts of rate 0.5 draw for 0 elements, not 64");
}

TEST(CheckTest, LeavesWhatAnUnknownOpReachesUncheckedAndComparesTheRest) {
  const Comparison verdict =
      Check("x: f32[4], y: f32[4]", "u = my.op(x) @pure  a = exp(x)  return u, a, y",
            "u = my.op(y) @pure  a = exp(y)  return u, a, y");
  EXPECT_THAT(verdict.unchecked,
              ElementsAre(AllOf(HasSubstr("output 0: node 'u'"), HasSubstr("my.op"))));
  EXPECT_THAT(verdict.differences, ElementsAre(HasSubstr("output 1")));
  EXPECT_EQ(verdict.compared, 2);
}

TEST(CheckTest, LeavesStorageThatAnUnknownOpMayWriteUnchecked) {
  for (const std::string_view write : {"u = my.op(v)", "u = my.op(v) @writes(v)",
                                       "u: f32[2] = my.op(v) @aliases(v)  w = zero_(u)"}) {
    const std::string body =
        fmt::format("c = clone(x)  v = slice(c, 0, 0, 2)  {}  y = exp(c)  return y", write);
    const Comparison verdict = Check("x: f32[4]", body, body);
    EXPECT_THAT(verdict.unchecked, ElementsAre(HasSubstr("output 0: node 'u'"))) << write;
    EXPECT_EQ(verdict.compared, 0);
  }
}

TEST(CheckTest, DoesNotPassAnOutputWithoutAFiniteElement) {
  constexpr std::string_view kBody = "y = mul(x, nan)  return y";
  const Comparison verdict = Check("x: f32[4]", kBody, kBody);
  EXPECT_THAT(verdict.unchecked, ElementsAre(HasSubstr("no element is finite")));
  EXPECT_EQ(verdict.compared, 0);
}

TEST(CheckTest, BothProgramsMustRaiseOrNeither) {
  constexpr std::string_view kRaises = "i = arange(9)  y = index_select(x, 0, i)  return y";
  constexpr std::string_view kReturns = "y = zeros([9])  return y";
  const Comparison both = Check("x: f32[4]", kRaises, kRaises);
  EXPECT_THAT(both.differences, IsEmpty());
  EXPECT_THAT(both.unchecked, ElementsAre(HasSubstr("node 'y' raises: index 4 is out of range")));
  ExpectDifference(Check("x: f32[4]", kRaises, kReturns), "only in the first program");
  ExpectDifference(Check("x: f32[4]", kReturns, kRaises), "only in the second program");
}

TEST(CheckTest, AppliesAutocast) {
  ExpectPass(Check("a: f32[4, 4], b: f32[4, 4]", "y = mm(a, b) @autocast(bf16)  return y",
                   "p = .bfloat16(a)  q = .bfloat16(b)  y = mm(p, q)  return y"));
}

// The square of x, whose backward reads x as `restore` leaves it.
std::string Squaring(std::string_view dtype, std::string_view restore) {
  return fmt::format(R"(
      forward(x: f32[256]) {{ y = mul(x, x)  s = _to_copy(x, dtype=torch.{1})  return y }}
      backward(s: {0}[256], dy: f32[256]) {{
        w = .float(s)  r = {2}  p = mul(r, dy)  dx = mul(p, 2)  return dx
      }}
      saved s -> s  tangents(dy))",
                     ShortName(ParseDType(dtype)), dtype, restore);
}

TEST(CheckTest, LossyGradientsMayBeRoundedButNotWrong) {
  const std::string exact = Squaring("float32", "alias(w)");
  const std::string rounded = Squaring("float8_e4m3fn", "alias(w)");
  ExpectPass(Check(exact, rounded, Numerics::kLossy), 2);
  ExpectDifference(Check(exact, rounded, Numerics::kResampling), "the gradient of input 'x'");
  ExpectDifference(Check(exact, Squaring("float8_e4m3fn", "mul(w, 1.25)"), Numerics::kLossy),
                   "mean relative error is 0.2");
  ExpectDifference(Check(exact, Squaring("float8_e4m3fn", "mul(w, 2)"), Numerics::kLossy),
                   "the gradient of input 'x': the relative error is");
  ExpectDifference(Check(exact, Squaring("float32", "div(w, 0)"), Numerics::kLossy), "inf");
}

}  // namespace
}  // namespace graphopt
