#include "api/edits.h"

#include <nlohmann/json.hpp>

#include "passes/passes.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using nlohmann::json;

json EditsOf(std::string_view text) {
  const Module before = Parse(text);
  Module after = before;
  RunPipeline(after, OpTable::BuiltIn(), BuiltInPasses(),
              Configure(BuiltInPasses(), {{"until", "pre_grad"}, {"profit", "always"}}));
  return json::parse(WriteEdits(before, after)).at(0);
}

TEST(EditsTest, KeepsNodesThatWereOnlyNormalized) {
  const json edits = EditsOf(R"(graph(x: f32[2, 3]) {
    t = .transpose(x, 0, -1)
    y = torch.concat([t, t], axis=-1)
    out: return y
  })");
  EXPECT_EQ(edits["kept"], json({"x", "t", "y", "out"}));
  EXPECT_TRUE(edits["sources"].empty());
}

TEST(EditsTest, NamesWhatStandsForARemovedNode) {
  const json edits = EditsOf(R"(graph(x: f32[2, 3]) {
    a = exp(x)
    b = exp(x)
    dead = sin(x)
    y = add(a, b)
    out: return y
  })");
  EXPECT_EQ(edits["kept"], json({"x", "a", "y", "out"}));
  EXPECT_EQ(edits["successors"], json::parse(R"({"b": {"node": "a"}, "dead": null})"));
}

TEST(EditsTest, GivesTheSourcesOfEachNewNode) {
  const json edits = EditsOf(R"(graph(x: f32[2, 4], u: f32[3, 4], v: f32[3, 4]) {
    p = linear(x, u)
    q = linear(x, v)
    y = cat([p, q], 1)
    out: return y
  })");
  EXPECT_EQ(edits["kept"], json({"x", "u", "v", "out"}));
  EXPECT_EQ(edits["sources"]["cat"], json({"p", "q"}));
}

}  // namespace
}  // namespace graphopt
