#include "analysis/dependences.h"
#include "analysis/facts.h"
#include "analysis/liveness.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::ElementsAre;

struct Analyzed {
  explicit Analyzed(std::string_view text) : module(Parse(text)), facts(module.graph, false) {}
  ValueId operator[](std::string_view name) const { return ValueNamed(module.graph, name); }
  NodeId node(std::string_view name) const { return module.graph.producer((*this)[name]); }

  Module module;
  Facts facts;
};

TEST(StorageTest, WritesAndEscapesReachEveryAlias) {
  Analyzed it(R"(graph(x: f32[4] @alias_group("g"), twin: f32[4] @alias_group("g"), other: f32[4]) {
    head = slice(x, 0, 0, 2)
    written = relu_(head)
    fresh = exp(other)
    row = unsqueeze(fresh, 0)
    return row
  })");
  Storage& storage = it.facts.storage();
  EXPECT_TRUE(storage.IsWrittenAfter(it["twin"], it.node("head")));
  EXPECT_FALSE(storage.IsWrittenAfter(it["twin"], it.node("fresh")));
  EXPECT_FALSE(storage.IsWritten(it["other"]));
  EXPECT_TRUE(storage.Escapes(it["fresh"]));
  EXPECT_FALSE(storage.IsReturned(it["fresh"]));
}

TEST(StorageTest, AnUnknownOpMayWriteWhatAnEarlierOneKept) {
  Analyzed it(R"(graph(x: f32[4]) {
    kept = exp(x)
    private = sin(x)
    first = lib.keep(kept)
    between = add(kept, private)
    second = lib.poke()
    return between
  })");
  Storage& storage = it.facts.storage();
  EXPECT_TRUE(storage.IsWrittenAfter(it["kept"], it.node("between")));
  EXPECT_FALSE(storage.IsWritten(it["private"]));
  EXPECT_FALSE(storage.InSameRegion(it.node("private"), it.node("between")));
}

TEST(VisibleStridesTest, FlowBackThroughPointwiseOpsButNotProducts) {
  Analyzed it(R"(graph(x: f32[4, 4], y: f32[4, 4], z: f32[4, 4]) {
    a = relu(x)
    b = relu(y)
    p = mm(b, b)
    c = relu(z)
    opaque: f32[] = lib.peek(c) @pure
    return a, p
  })");
  VisibleStrides& visible = it.facts.visible_strides();
  EXPECT_TRUE(visible[it["x"]]);
  EXPECT_FALSE(visible[it["b"]]);
  EXPECT_TRUE(visible[it["z"]]);
}

TEST(GradientPathsTest, SeparatesValuesThatFeedDifferentOutputs) {
  Analyzed it(R"(graph(a: f32[2] grad, b: f32[2] grad, c: f32[2] grad, d: f32[2] grad) {
    stopped = detach(d)
    both = cat([a, b, stopped])
    alone = relu(c)
    return both, alone
  })");
  GradientPaths& paths = it.facts.gradient_paths();
  EXPECT_EQ(paths[it["a"]], paths[it["b"]]);
  EXPECT_NE(paths[it["a"]], paths[it["c"]]);
  EXPECT_EQ(paths[it["d"]], GradientPaths::kEmpty);
}

TEST(DependencesTest, AReadStaysBeforeTheWriteThatFollowsIt) {
  Analyzed it(R"(graph(x: f32[2], y: f32[2]) {
    read = sin(x)
    write = relu_(x)
    free = exp(y)
    late = sin(free)
    return read, late
  })");
  const Dependences dependences(it.module.graph, it.facts.storage());
  const std::vector<NodeId> group = {it.node("read"), it.node("late")};
  it.module.graph.Reorder(dependences.OrderWithAdjacent({group}));
  EXPECT_THAT(OpsOf(it.module.graph), ElementsAre("exp", "sin", "sin", "relu_"));
}

TEST(SavedBytesTest, CountsEachStorageOnceAndLeavesOutInputs) {
  EXPECT_EQ(SavedBytes(Parse(R"(
    forward(x: f32[4, 8]) {
      h = exp(x)
      row = select(h, 0, 0)
      flipped = permute(h, [1, 0])
      return x
    }
    backward(x: f32[4, 8], row: f32[8], flipped: f32[8, 4]) { return None }
    saved x -> x  saved row -> row  saved flipped -> flipped
    tangents(None))")),
            4 * 8 * 4);
}

}  // namespace
}  // namespace graphopt
