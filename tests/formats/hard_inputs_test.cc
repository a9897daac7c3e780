// Input at and past the limits, and as people write it.
#include <absl/strings/str_replace.h>
#include <fmt/ranges.h>

#include "eval/check.h"
#include "eval/footprint.h"
#include "formats/json.h"
#include "formats/text.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// `format` may mention the item's number.
std::string Repeat(int count, std::string_view format, std::string_view separator = ", ") {
  std::vector<std::string> items;
  for (int i = 0; i < count; ++i) items.push_back(fmt::format(fmt::runtime(format), i));
  return fmt::to_string(fmt::join(items, separator));
}

std::string WithShape(std::string_view sizes) {
  return fmt::format("graph(x: f32[{}]) {{ return x }}", sizes);
}

std::string WithCall(std::string_view call) {
  return fmt::format("graph(x: f32[1]) {{ y = {} return y }}", call);
}

TEST(LimitsTest, TakeTheLargestAndNameThemselvesPastIt) {
  struct Case {
    std::string largest, next, message;
  };
  const auto view = [](int rank) {
    return WithCall(fmt::format("view(x, [{}])", Repeat(rank, "1")));
  };
  const auto sum = [](int terms) { return WithShape(Repeat(terms, "n{}", " + ")); };
  const std::vector<Case> cases = {
      {WithShape(Repeat(64, "1")), WithShape(Repeat(65, "1")), "rank 65 is over the limit of 64"},
      {view(64), view(65), "node 'y': aten.view: the rank 65 is over the limit of 64"},
      {sum(4096), sum(4097), "over 4096 terms"},
      {WithShape("n**32 * n**32"), WithShape("n**32 * n**33"), "degree is over 64"},
      {WithShape(Repeat(2000, "n", "")), WithShape(Repeat(2001, "n", "")), "over 2000 characters"},
      {WithShape("2**62 - 1 + 2**62"), WithShape("2**62 + 2**62"), "overflows 64 bits"},
      {WithShape("2**62"), WithShape("2**64"), "overflows 64 bits"},
      {WithShape("2**31, 2**31"), WithShape("2**31, 2**32"), "overflows 64 bits"},
      {WithCall("expand(x, [2147483648, 2147483648])"),
       WithCall("expand(x, [2147483648, 4294967296])"), "overflows 64 bits"},
  };
  for (const auto& [largest, next, message] : cases) {
    EXPECT_EQ(ErrorOf(largest), "accepted") << message;
    EXPECT_THAT(ErrorOf(next), HasSubstr(message));
  }
}

constexpr const char* kTooMany = "over 2097152 results and operands that it does not name";

TEST(LimitsTest, AShortLineCannotAskForBillionsOfValues) {
  const Module module = Parse("graph(x: f32[2**20 + 1]) { y = unbind(x) return y }");
  EXPECT_THAT(PrintText(module), HasSubstr("y: unknown"));
  EXPECT_THAT(ErrorOf(fmt::format("graph(x: f32[2**13]) {{ s = unbind(x) return {} }}",
                                  Repeat(1 << 13, "s"))),
              HasSubstr(kTooMany));
}

TEST(LimitsTest, PiecesCountOverTheWholeFileAndByTheirSize) {
  const std::string subgraph = R"(subgraph "g{}"(x: f32[2**19]) {{ s = unbind(x) return x }})";
  EXPECT_THAT(ErrorOf(fmt::format("graph() {{ {} return None }}", Repeat(5, subgraph, " "))),
              HasSubstr(kTooMany));
  EXPECT_THAT(ErrorOf(fmt::format("graph(x: f32[2**17, {}]) {{ s = unbind(x) return x }}",
                                  Repeat(2000, "n", ""))),
              HasSubstr(kTooMany));
  EXPECT_THAT(PrintText(Parse(fmt::format("graph(x: f32[2**20, {}]) {{ y = unbind(x) return y }}",
                                          Repeat(63, "1")))),
              HasSubstr("y: unknown"));
}

TEST(LimitsTest, ASizeGrowsWithACallsOperandsButNotAlongAChain) {
  const std::string inputs = Repeat(200, "x{0}: f32[n{0}]");
  EXPECT_THAT(PrintText(Parse(fmt::format("graph({}) {{ y = cat([{}]) return y }}", inputs,
                                          Repeat(200, "x{}")))),
              HasSubstr("y: f32[n0 + n1 + "));
  std::string chain = "v0 = relu(x0)";
  for (int i = 1; i < 200; ++i) chain += fmt::format(" v{0} = cat([v{1}, x{0}])", i, i - 1);
  const std::string text =
      PrintText(Parse(fmt::format("graph({}) {{ {} return v199 }}", inputs, chain)));
  EXPECT_THAT(text, HasSubstr("v129: f32["));
  EXPECT_THAT(text, HasSubstr("v130: unknown"));
}

TEST(LimitsTest, ACheckTooLargeForMemoryIsNotStarted) {
  const Module module =
      Parse(fmt::format("graph({}) {{ return x0 }}", Repeat(9, "x{}: f32[2**27]")));
  const Comparison verdict = Compare(OpTable::BuiltIn(), module, module, Numerics::kBitExact, 0);
  EXPECT_THAT(verdict.unchecked,
              ElementsAre(HasSubstr("everything: it needs 18.0 GiB, and the evaluator's limit")));
}

TEST(LimitsTest, TheEvaluatorsMemoryCountsNeitherViewsNorTheDead) {
  const Module module = Parse(R"(graph(x: f32[10, 10]) {
    a = relu(x)
    b = t(a)
    c = sin(b)
    d = cos(c)
    return d
  })");
  EXPECT_EQ(PeakEvaluatorBytes(module, {}), 3 * 100 * 8);
}

TEST(PeopleTest, WholeFloatsAreIntegersOnlyWhereNothingElseFits) {
  const auto graph = [](std::string_view point) {
    return PrintText(Parse(absl::StrReplaceAll(R"(graph(x: i64[4$, 2]) {
      a = .view(x, 2$, -1$)
      b = torch.sum(a, dim=(1$,))
      c = operator.mul(b, 2.0)
      return c
    })",
                                               {{"$", std::string(point)}})));
  };
  EXPECT_EQ(graph(".0"), graph(""));
  EXPECT_THAT(graph(".0"), HasSubstr("c: f32[2] = operator.mul(b, 2.0)"));
}

TEST(PeopleTest, TextMayHaveAMarkCarriageReturnsAndPyTorchsDTypes) {
  const std::string clean =
      "# größe\ngraph(é: f32[批]) {\n y = relu(é) @autocast(bf16)\n return y\n}";
  const std::string messy =
      "\xEF\xBB\xBF" +
      absl::StrReplaceAll(clean,
                          {{"\n", "\r\n"}, {"f32", "torch.float32"}, {"bf16", "torch.bfloat16"}});
  EXPECT_EQ(WriteJson(Parse(messy)), WriteJson(Parse(clean)));
}

TEST(PeopleTest, TextThatSaysAThingTwiceIsRefused) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {WithCall("my.f(x, k=1, k=2)"), "keyword 'k'"},
      {WithCall(R"(my.f(dict("k", 1, "k", 2)))"), "key 'k'"},
      {WithCall("relu(x) @autocast(f16) @autocast(bf16)"), "annotation 'autocast'"},
      {WithCall(R"(relu(x) @at("m.py", 1, code="a", code="b"))"), "field 'code'"},
      {WithCall("relu(x) " + Repeat(2, R"(subgraph "g"() {{ return None }})", " ")),
       "subgraph 'g'"},
      {"symbol n() symbol n() " + WithShape("n"), "symbol 'n'"},
      {"symbol n(min=1, min=2) " + WithShape("n"), "fact 'min'"},
  };
  for (const auto& [text, what] : cases)
    EXPECT_THAT(ErrorOf(text), HasSubstr(what + " is repeated"));
}

TEST(PeopleTest, AValueIsAFlatListOfNumbersOnAConstant) {
  for (const char* value : {"[[1]]", R"(["1"])", "[x]", "[None]", "[complex(x, 1)]"}) {
    EXPECT_THAT(ErrorOf(fmt::format(
                    R"(graph(x: f32[]) {{ c: c64[1] = attribute "c" {} return c }})", value)),
                HasSubstr("node 'c': its value must be a flat list of numbers"));
  }
  EXPECT_THAT(ErrorOf(R"({"nodes": [{"name": "x", "op": "placeholder", "value": [1]}]})"),
              HasSubstr("node 'x': only a get_attr has a value"));
}

TEST(PeopleTest, TextMayNameAConstantAsPyTorchPrintsIt) {
  EXPECT_THAT(PrintText(Parse(WithCall(R"(my.f(layout("torch.strided")))"))),
              HasSubstr(R"(layout("strided"))"));
}

TEST(PeopleTest, ADeviceIsSpelledAsPyTorchDemands) {
  const std::string json = WriteJson(Parse("graph(x: f32[] on cuda:10) { return x }"));
  for (const char* index : {"", "00", "-1", "+1", "1x", "99999999999999999999"})
    EXPECT_THAT(ErrorOf(absl::StrReplaceAll(json, {{"10", index}})), HasSubstr("is no device"));
}

TEST(PeopleTest, ANameInAnotherEncodingIsRefused) {
  EXPECT_THAT(ErrorOf("graph(caf\xE9: f32[]) { return None }"),
              HasSubstr("line 1, column 7: \"caf\xEF\xBF\xBD\" is not UTF-8"));
}

TEST(PeopleTest, NothingHidesBehindAZeroByte) {
  const std::string json = WriteJson(Parse(WithShape("1")));
  EXPECT_THAT(ErrorOf(json + '\0' + json), HasSubstr("line 4, column 1: a zero byte follows"));
}

TEST(PeopleTest, SyntaxErrorsGiveThePlaceAndTheHint) {
  for (const char* value : {"NaN", "Infinity", "'a'", "// no", "\xFF"}) {
    const std::string message = ErrorOf(fmt::format("{{\"meta\":\r\n [\"é\", {}]}}", value));
    EXPECT_THAT(message, HasSubstr("line 2, column "));
    EXPECT_THAT(message,
                HasSubstr(R"(UTF-8 JSON, with infinity and NaN written {"float": "inf"})"));
    EXPECT_THAT(message, testing::Not(HasSubstr("\xFF")));
  }
  EXPECT_THAT(ErrorOf("{\"meta\":\n [\"é\", 1e999]}"),
              HasSubstr("line 2, column 12: number overflow"));
}

}  // namespace
}  // namespace graphopt
