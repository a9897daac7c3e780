// The public API, as a host uses it.
#include <gmock/gmock.h>

#include <thread>

#include "graphopt/check.h"

namespace graphopt {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

ProgramDescription Heads(int count) {
  ProgramDescription program{.symbols = {{.name = "n", .min = 1, .example = 8}}};
  program.nodes.push_back(
      {.name = "x", .op = "placeholder", .types = {{.shape = {Argument::Size("n"), 4}}}});
  std::vector<Argument> heads;
  for (int i = 0; i < count; ++i) {
    const std::string weight = "w" + std::to_string(i), head = "h" + std::to_string(i);
    program.nodes.push_back({.name = weight,
                             .op = "placeholder",
                             .types = {{.shape = {3, 4}, .requires_grad = true}},
                             .role = "parameter"});
    program.nodes.push_back({.name = head,
                             .target = "torch.nn.functional.linear",
                             .args = {Argument::Node("x"), Argument::Node(weight)},
                             .location = {"heads.host", 10 + i}});
    heads.push_back(Argument::Node(head));
  }
  program.nodes.push_back({.name = "y",
                           .target = "torch.cat",
                           .args = {Argument::List(heads)},
                           .kwargs = {{"dim", -1}}});
  program.nodes.push_back(
      {.name = "out", .op = "output", .args = {Argument::List({Argument::Node("y")})}});
  return program;
}

TEST(EmbeddingTest, OptimizesSavesAndLoads) {
  Program program = *Program::Build(Heads(3));
  EXPECT_THAT(*Optimize(program, {{"profit", "always"}}), HasSubstr("batch_linear"));
  const auto path = std::filesystem::path(testing::TempDir()) / "graphopt_heads.json";
  ASSERT_EQ(program.Save(path), absl::OkStatus());
  EXPECT_EQ(Program::Load(path)->ToJson(), program.ToJson());
  std::filesystem::remove(path);
  EXPECT_THAT(std::string(Program::Load(path).status().message()), HasSubstr(path.string()));
}

TEST(EmbeddingTest, ReadsTheResultItsRemarksAndItsProvenance) {
  Program program = *Program::Build(Heads(3));
  const Report report = *RunPasses(program, {{"profit", "always"}, {"until", "pre_grad"}});
  const auto batched = std::ranges::find(report.remarks, "batch_linear", &Report::Remark::pass);
  ASSERT_NE(batched, report.remarks.end());
  EXPECT_EQ(batched->node, "h0");
  EXPECT_EQ(batched->location.line, 10);

  const std::vector<NodeDescription> nodes = program.Describe().nodes;
  const auto linear = std::ranges::find(nodes, "aten.linear.default", &NodeDescription::target);
  ASSERT_NE(linear, nodes.end());
  EXPECT_THAT(linear->sources, ElementsAre("h0", "h1", "h2"));
  EXPECT_EQ(linear->made_by, "batch_linear:siblings");
  EXPECT_EQ(linear->types[0].shape[0].text, "n");
  EXPECT_EQ(linear->types[0].shape[1].integer, 9);
}

TEST(EmbeddingTest, ADescriptionBuildsTheSameProgram) {
  Program training = *Program::Build(Heads(2));
  ASSERT_TRUE(RunPasses(training, {{"training", "true"}}).ok());
  const Program copy = Program::Build(training.Describe()).value();
  EXPECT_THAT(Check(training, copy)->differences, testing::IsEmpty());
  EXPECT_EQ(copy.Describe().saved, training.Describe().saved);

  const Program odd = Program::Parse(R"({"nodes": [
    {"name": "x", "op": "placeholder", "type": {"dtype": "f16", "shape": [2], "device": "cuda:0"}, "alias_group": "g"},
    {"name": "k", "op": "placeholder", "type": {"scalar": "int", "value": "k"}},
    {"name": "c", "op": "get_attr", "target": "c", "value": [1, 2], "type": {"dtype": "i64", "shape": [2]}},
    {"name": "y", "op": "call_function", "target": "lib.f", "mode": {"grad": false, "autocast": "bf16"},
     "args": [null, true, 1.5, {"float": "-inf"}, "s", {"size": "2*k"}, {"dtype": "i8"}, {"device": "cpu"},
              {"layout": "strided"}, {"memory_format": "channels_last"}, {"ellipsis": null}, {"tuple": [{"node": "x"}]},
              {"slice": [null, 1, 2]}, {"dict": {"a": [1]}}, {"complex": [1.0, 2.0]}], "type": ["none", "unknown"]},
    {"name": "out", "op": "output", "args": [[]]}]})")
                          .value();
  EXPECT_EQ(Program::Build(odd.Describe()).value().ToJson(), odd.ToJson());
}

TEST(EmbeddingTest, ABadDescriptionNamesTheNodeAndItsLine) {
  ProgramDescription description = Heads(2);
  description.nodes[1].types[0].shape = {3, 5};
  const absl::Status status = Program::Build(description).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_THAT(std::string(status.message()), HasSubstr("node 'h0' (heads.host:10)"));
  description.nodes[0].name = "\xff";
  EXPECT_THAT(std::string(Program::Build(description).status().message()), HasSubstr("UTF-8"));
}

TEST(EmbeddingTest, AConfigurationIsOneOfTheOptionsInOrder) {
  const auto batches = [](const Options& options) {
    Program program = *Program::Build(Heads(3));
    return std::ranges::any_of(RunPasses(program, options)->remarks, [](const auto& remark) {
      return remark.pass == "batch_linear" && remark.applied;
    });
  };
  const std::string config = "profit: always\nbatch_linear: False\n";
  EXPECT_FALSE(batches({{"batch_linear", "true"}, {"config", config}}));
  EXPECT_TRUE(batches({{"config", config}, {"batch_linear", "true"}}));
  EXPECT_FALSE(batches({{"tuning_table", "{otherwise: never}"}}));

  Program program = *Program::Build(Heads(3));
  const absl::Status status = RunPasses(program, {{"config", "\nproft: always"}}).status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_THAT(std::string(status.message()),
              HasSubstr(":2: unknown option 'proft'; did you mean 'profit'?"));
}

TEST(EmbeddingTest, AHostAssemblesPipelines) {
  Context context;
  const Context untouched = context;
  ASSERT_TRUE(context.AddPipeline("mine", {"cleanup", "lower"}).ok());
  EXPECT_EQ(context.AddPipeline("other", {"lowr"}).message(),
            "unknown pass 'lowr'; did you mean 'lower'?");
  Program program = *Program::Build(Heads(2), context),
          other = *Program::Build(Heads(2), untouched);
  ASSERT_TRUE(RunPasses(program, {{"passes", "mine"}}).ok());
  EXPECT_EQ(
      std::ranges::count(program.Describe().nodes, "aten.mm.default", &NodeDescription::target), 2);
  EXPECT_TRUE(absl::IsInvalidArgument(RunPasses(other, {{"passes", "mine"}}).status()));
}

TEST(EmbeddingTest, ACancelledRunLeavesTheProgramAsItWas) {
  std::stop_source source;
  int visits = 0;
  Context context;
  ASSERT_TRUE(context
                  .Extend("host",
                          [&](plugin::Registry& registry) {
                            registry.AddRules("cancel", "",
                                              {{"", [&](plugin::Rewriter&, const plugin::Call&) {
                                                  ++visits;
                                                  source.request_stop();
                                                  return plugin::Outcome();
                                                }}});
                          })
                  .ok());
  Program program = *Program::Build(Heads(4), context);
  const std::string before = program.ToJson();
  EXPECT_TRUE(absl::IsCancelled(RunPasses(program, {}, source.get_token()).status()));
  EXPECT_EQ(visits, 1);
  EXPECT_EQ(program.ToJson(), before);
  EXPECT_TRUE(RunPasses(program).ok());
}

// tools/test-builds also runs this under ThreadSanitizer.
TEST(EmbeddingTest, EightThreadsShareAContext) {
  Context context;
  ASSERT_TRUE(context
                  .Extend("host",
                          [](plugin::Registry& registry) {
                            registry.AddOp("host::same(Tensor x) -> Tensor")
                                .DefinedAs([](plugin::Builder& builder, const plugin::Call& call) {
                                  return builder.Emit("clone", {call["x"]});
                                });
                            registry.AddRules(
                                "look", "",
                                {{"linear", [](plugin::Rewriter&, const plugin::Call& call) {
                                    return plugin::Missed("looked", call["weight"].dtype());
                                  }}});
                          })
                  .ok());
  const auto optimize = [&](int heads) {
    ProgramDescription description = Heads(heads);
    description.nodes.insert(description.nodes.end() - 1,
                             {.name = "z", .target = "host.same", .args = {Argument::Node("y")}});
    description.nodes.back().args = {Argument::List({Argument::Node("z")})};
    Program program = Program::Build(description, context).value();
    EXPECT_TRUE(RunPasses(program, {{"training", "true"}, {"profit", "always"}}).ok());
    EXPECT_THAT(Check(*Program::Build(description, context), program)->differences,
                testing::IsEmpty());
    return Program::Parse(program.ToText(), context).value().ToJson();
  };
  std::vector<std::string> results(8);
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < std::ssize(results); ++i) {
      threads.emplace_back([&, i] {
        for (int repeat = 0; repeat < 5; ++repeat) results[i] = optimize(2 + i);
      });
    }
  }
  for (int i = 0; i < std::ssize(results); ++i) EXPECT_EQ(results[i], optimize(2 + i));
}

TEST(PublicCheckTest, AnIncompleteCheckFailsUnlessItIsAllowed) {
  const Program program = *Program::Parse("graph(x: f32[4]) { y = mylib.f(x) return y }");
  EXPECT_EQ(Check(program, program).status().code(), absl::StatusCode::kFailedPrecondition);
  EXPECT_FALSE(Check(program, program, /*seed=*/0, Unchecked::kAllowed)->unchecked.empty());
}

}  // namespace
}  // namespace graphopt
