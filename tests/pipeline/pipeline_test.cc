#include "explain/mappings.h"
#include "explain/provenance.h"
#include "passes/passes.h"
#include "rewrite/rewriter.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

constexpr std::string_view kHeads = R"(graph(x: f32[2, 4], a: f32[3, 4], b: f32[3, 4]) {
  p = linear(x, a)
  q = linear(x, b)
  y = cat([p, q], 1)
  z = sum(y)
  return z
})";

std::vector<std::string> PassesRun(const Assignments& assignments, std::string_view text = kHeads) {
  Module module = Parse(text);
  std::vector<std::string> names;
  for (const PassStatistics& each : RunPipeline(module, OpTable::BuiltIn(), BuiltInPasses(),
                                                Configure(BuiltInPasses(), assignments))
                                        .passes) {
    names.push_back(each.pass->name);
  }
  return names;
}

std::string ErrorWith(const std::string& key, const std::string& value) {
  try {
    PassesRun({{key, value}});
  } catch (const Invalid& error) {
    return error.what();
  }
  return "accepted";
}

TEST(PipelineTest, RunsWhatIsNamedAfterWhatThatNeeds) {
  EXPECT_THAT(PassesRun({{"passes", "remove_dead_code"}}), ElementsAre("remove_dead_code"));
  EXPECT_THAT(PassesRun({{"passes", "batch_linear, lower"}}),
              ElementsAre("normalize", "batch_linear", "lower"));
}

TEST(PipelineTest, OptionsSwitchPassesOnAndOff) {
  EXPECT_THAT(PassesRun({}), Not(Contains("activation_quantization")));
  EXPECT_THAT(PassesRun({{"activation_quantization.size_in_mb", "0"}}),
              Contains("activation_quantization"));
  EXPECT_THAT(PassesRun({{"activation_quantization", "false"},
                         {"activation_quantization.size_in_mb", "0"}}),
              Not(Contains("activation_quantization")));
  EXPECT_THAT(PassesRun({{"batch_linear", "false"}}),
              AllOf(Contains("batch_dropout"), Not(Contains("batch_linear"))));
}

TEST(PipelineTest, PassesKeepToTheirStages) {
  EXPECT_THAT(PassesRun({{"until", "pre_grad"}}),
              AllOf(Contains("batch_linear"), Not(Contains("lower"))));
  EXPECT_THAT(PassesRun({}, "graphopt 1 post_grad\n" + std::string(kHeads)),
              AllOf(Contains("batch_matmul"), Not(Contains("remove_writes"))));
}

TEST(PipelineTest, BadOptionsComeWithASuggestion) {
  EXPECT_EQ(ErrorWith("batch_liner", "true"),
            "unknown option 'batch_liner'; did you mean 'batch_linear'?");
  EXPECT_EQ(ErrorWith("passes", "normalise"),
            "unknown pass 'normalise'; did you mean 'normalize'?");
  EXPECT_EQ(ErrorWith("profit", "allways"),
            "option 'profit': unknown value 'allways'; did you mean 'always'?");
  EXPECT_THAT(ErrorWith("max_rounds", "1.5"), HasSubstr("expected an integer"));
  EXPECT_THAT(ErrorWith("activation_quantization.size_in_mb", "-1"), HasSubstr("not negative"));
  EXPECT_THAT(ErrorWith("lower", "maybe"), HasSubstr("expected true or false"));
  EXPECT_THAT(ErrorWith("target", "tpu"), HasSubstr("unknown target 'tpu'"));
}

// Runs one rule, in a repeating pipeline, on the calls of `relu`.
class RewriterTest : public testing::Test {
 protected:
  PipelineResult Run(const Rule& rule) {
    const Rule on_relu = [rule](Rewriter& rewriter, NodeId id) {
      return OpName(rewriter.graph(), id) == "relu" ? rule(rewriter, id) : Outcome();
    };
    registry_ = {{{.name = "mine", .run = ForEachCall({on_relu})}},
                 {{"default", "", {"mine"}, true}}};
    return RunPipeline(module_, OpTable::BuiltIn(), registry_, Configure(registry_, {}));
  }

  Registry registry_;
  Module module_ = Parse("graph(x: f32[3, 3]) { y = relu(x)  return y }");
};

TEST_F(RewriterTest, ARuleThatNeverSettlesIsStoppedWithAWarning) {
  const PipelineResult result = Run([](Rewriter& rewriter, NodeId id) {
    rewriter.ReplaceNode(id, rewriter.Emit("relu", rewriter.ArgumentsOf(id)));
    return Applied("again");
  });
  EXPECT_THAT(result.warnings, ElementsAre(HasSubstr("stopped after 8 rounds")));
  EXPECT_THAT(OpsOf(module_.graph), ElementsAre("relu"));
}

TEST_F(RewriterTest, AWrongReplacementIsDeclinedAndLeavesNoTrace) {
  const std::vector<std::pair<std::string_view, std::function<Arg(Builder&, const Arg&)>>> cases = {
      {"type-changes",
       [](Builder& builder, const Arg& x) { return builder.Cast(x, DType::kFloat16); }},
      {"strides-visible",
       [](Builder& builder, const Arg& x) { return builder.Permute(x, {1, 0}); }},
      {"not-provable",
       [](Builder& builder, const Arg& x) {
         return builder.Reshape(x, {Size::Of({"k"}), Size::Of({"j"})});
       }},
  };
  for (const auto& each : cases) {
    const PipelineResult result = Run([&](Rewriter& rewriter, NodeId id) {
      rewriter.ReplaceNode(id, each.second(rewriter, rewriter.ArgumentsOf(id)[0]));
      return Applied("wrong");
    });
    ASSERT_EQ(result.remarks.size(), 1);
    EXPECT_EQ(result.remarks[0].code, each.first);
    EXPECT_THAT(OpsOf(module_.graph), ElementsAre("relu"));
  }
}

class ProvenanceTest : public RewriteTest {
 protected:
  ProvenanceTest() : RewriteTest("default") {}

  static std::vector<std::string_view> SourcesOf(const Module& module, const Label& label) {
    std::vector<std::string_view> names;
    for (const OriginId source : Provenance(module.origins).SourcesOf(label.origin)) {
      names.push_back(module.origins[source].node);
    }
    return names;
  }
};

TEST_F(ProvenanceTest, ABatchedCallDescendsFromAllSiblingsAndASliceFromOne) {
  const Module module = Optimize(R"(graph(a: f32[4], b: f32[4]) {
    p = tanh(a)
    q = tanh(b)
    y = sub(p, q)
    return y
  })");
  const Graph& graph = module.graph;
  const ValueId slice = ValueNamed(graph, "q");
  EXPECT_THAT(SourcesOf(module, graph.label(slice)), ElementsAre("q"));
  EXPECT_THAT(SourcesOf(module, graph.label(graph.operand(graph.producer(slice), 0))),
              ElementsAre("p", "q"));
  EXPECT_THAT(SourcesOf(module, graph.label(ValueNamed(graph, "y"))), ElementsAre("y"));
}

TEST_F(ProvenanceTest, MappingsGoBothWaysThroughMergingAndLowering) {
  constexpr std::string_view kText = R"(graph(x: f32[2, 4], w: f32[3, 4]) {
    p = linear(x, w)
    q = linear(x, w)
    y = mul(p, q)
    return y
  })";
  OptimizationRecord record;
  record.AddRun(Parse(kText), Optimize(kText), {}, {}, EagerBackend(*LoadTarget("cpu")), {});
  EXPECT_EQ(WriteNodeMappings(record), R"({"version": 2.0, "preToPost": {
  "x": ["x"],
  "w": ["w"],
  "p": ["permute", "p"],
  "q": ["permute", "p"],
  "y": ["y"],
  "output": ["output"]},
 "postToPre": {
  "x": ["x"],
  "w": ["w"],
  "permute": ["p", "q"],
  "p": ["p", "q"],
  "y": ["y"],
  "output": ["output"]},
 "cppCodeToPost": {}, "postToCppCode": {}}
)");
}

}  // namespace
}  // namespace graphopt
