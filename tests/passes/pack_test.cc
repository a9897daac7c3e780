#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Names = std::vector<std::string>;

struct PackTest : RewriteTest {
  PackTest() : RewriteTest("default") {
    Set("pack_weights", "true");
    Set("until", "pre_grad");
  }

  std::vector<Names> PacksOf(std::string_view text) {
    const Module module = Optimize(text);
    std::vector<Names> packs;
    for (const NodeId id : module.graph.nodes()) {
      const Syntax* syntax = module.graph[id].syntax;
      if (syntax != nullptr && !syntax->members.empty()) packs.push_back(syntax->members);
    }
    return packs;
  }

  std::string RefusalOf(std::string_view text) {
    const Options options = {{"pack_weights", "true"}};
    return std::string(TryRewrite(text, options, context()).status().message());
  }
};

// Four heads on one input. `last` is the type of the fourth weight, and `more` follows the calls.
std::string Heads(std::string_view last = "f32[4, 8] grad @parameter",
                  std::string_view more = "return y") {
  return fmt::format(R"(graph(x: f32[n, 8], t: f32[4, 8] grad @parameter @target("left.0.weight"),
      u: f32[4, 8] grad @parameter @target("left.1.weight"),
      v: f32[4, 8] grad @parameter @target("right.weight"), w: {}) {{
    a = linear(x, t)  b = linear(x, u)  c = linear(x, v)  d = linear(x, w)
    y = cat([a, b, c, d], 1)
    {}
  }})",
                     last, more);
}

TEST_F(PackTest, LeavesOneCallOnOneInput) {
  EXPECT_THAT(PacksOf(Heads()), ElementsAre(Names{"t", "u", "v", "w"}));
  ExpectOps(Heads("f32[4, 8] grad @parameter", "z = relu(y)  return z"), {"linear", "relu"});
}

TEST_F(PackTest, PacksWeightsOfUnequalHeight) {
  EXPECT_THAT(PacksOf(Heads("f32[7, 8] grad @parameter")), ElementsAre(Names{"t", "u", "v", "w"}));
}

TEST_F(PackTest, LeavesOutWhatIsFrozenAloneOrNoParameter) {
  for (const char* last : {"f32[4, 8] @parameter", "f32[4, 8] grad"})
    EXPECT_THAT(PacksOf(Heads(last)), ElementsAre(Names{"t", "u", "v"})) << last;
}

TEST_F(PackTest, LeavesOutWhatIsReturned) {
  EXPECT_THAT(PacksOf(Heads("f32[4, 8] grad @parameter", "return y, w")),
              ElementsAre(Names{"t", "u", "v"}));
}

TEST_F(PackTest, LeavesOutWhatGetsNoGradient) {
  const std::string graph =
      Heads("f32[4, 8] grad @parameter", "e = detach(d)  z = cat([a, b, c, e], 1)  return z");
  EXPECT_THAT(PacksOf(graph), ElementsAre(Names{"t", "u", "v"}));
}

TEST_F(PackTest, KeepsApartWhatOtherResultsReach) {
  EXPECT_THAT(PacksOf(Heads("f32[4, 8] grad @parameter", "penalty = sum(w)  return y, penalty")),
              ElementsAre(Names{"t", "u", "v"}));
  EXPECT_THAT(PacksOf(Heads("f32[4, 8] grad @parameter", "return a, b, c, d")), IsEmpty());
}

TEST_F(PackTest, ObeysExcludeAndGroupBy) {
  Set("pack_weights.group_by", "left");
  EXPECT_THAT(PacksOf(Heads()), ElementsAre(Names{"t", "u"}, Names{"v", "w"}));
  Set("pack_weights.exclude", "*.1, nothing");
  EXPECT_THAT(PacksOf(Heads()), ElementsAre(Names{"v", "w"}));
}

TEST_F(PackTest, DeclinesWhereNothingWouldBeJoined) {
  EXPECT_THAT(PacksOf(R"(graph(x: f32[n, 8], u: f32[8, 8] @parameter, v: f32[8, 8] @parameter) {
    a = linear(x, u)  b = linear(a, v)  return b
  })"),
              IsEmpty());
}

TEST_F(PackTest, PacksUnderADifferentiatedProgram) {
  Set("training", "true");
  Set("until", "post_grad");
  EXPECT_THAT(PacksOf(Heads()), ElementsAre(Names{"t", "u", "v", "w"}));
}

TEST_F(PackTest, LeavesOutAWeightWhoseOffsetAnUnknownOpSees) {
  AllowUnchecked();
  const std::string seen = "s = detach(w)  z: f32[4, 8] = lib.f(s) @pure";
  EXPECT_THAT(PacksOf(Heads("f32[4, 8] grad @parameter", seen + " return y, z")),
              ElementsAre(Names{"t", "u", "v"}));
  EXPECT_THAT(
      RefusalOf(R"(graph(p: f32[2, 4, 8] @members("v", "w"), v: f32[4, 8], w: f32[4, 8]) {)" +
                seen + " return z }"),
      HasSubstr("may see the offset of 'w'"));
}

TEST_F(PackTest, KeepsADeclaredLayout) {
  EXPECT_THAT(PacksOf(R"(graph(p: f32[2, 8, 8] @parameter @members("v", "u"), x: f32[n, 8],
      u: f32[8, 8] @parameter, v: f32[8, 8] @parameter) {
    a = linear(x, u)  b = linear(a, v)  return b
  })"),
              ElementsAre(Names{"v", "u"}));
}

TEST_F(PackTest, RefusesALayoutThatCannotHold) {
  const auto graph = [](std::string_view pack, std::string_view call = "add") {
    return fmt::format("graph(p: {}, u: f32[8], v: f32[8], i: i64[8]) {{ y = {}(u, v)  return y }}",
                       pack, call);
  };
  EXPECT_THAT(RefusalOf(graph(R"(f32[2, 8] @members("u", "z"))")), HasSubstr("only some"));
  EXPECT_THAT(RefusalOf(graph(R"(f32[2, 8] @members("u", "v"))", "add_")), HasSubstr("write"));
  EXPECT_THAT(RefusalOf(graph(R"(f32[3, 8] @members("u", "v"))")), HasSubstr("do not fill"));
  EXPECT_THAT(RefusalOf(graph(R"(f32[2, 8] @members("u", "i"))")), HasSubstr("'i' differs"));
  EXPECT_THAT(RefusalOf(graph(R"(f32[2, 8] @members("u", "u"))")), HasSubstr("more than once"));
}

}  // namespace
}  // namespace graphopt
