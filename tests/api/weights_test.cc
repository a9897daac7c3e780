// Weights, running and descriptions, as a host uses them.
#include <gmock/gmock.h>

#include <thread>

#include "graphopt/check.h"
#include "graphopt/runner.h"

namespace graphopt {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::SizeIs;

constexpr std::string_view kLayer = R"(
  graph(w: f32[2, 2] grad @parameter @target("fc.weight"), x: f32[n, 2]) {
    u = mul(w, 2)  h = linear(x, u)  y = relu(h)  return y })";

HostTensors Weights() { return {{"fc.weight", HostTensor::Of<float>({1, 2, -3, 1}, {2, 2})}}; }
HostTensors Inputs() { return {{"x", HostTensor::Of<float>({1, 1, 0, 2}, {2, 2})}}; }

std::vector<float> Floats(const HostTensor& tensor) {
  const auto* first = static_cast<const float*>(tensor.data.get());
  return {first, first + tensor.bytes / sizeof(float)};
}

TEST(WeightsTest, FoldsSavesLoadsAndRuns) {
  Program program = *Program::Parse(kLayer);
  HostTensors weights = Weights();
  ASSERT_TRUE(RunPassesAndFold(program, weights).ok());
  EXPECT_THAT(program.ToText(), Not(HasSubstr("mul")));
  ASSERT_THAT(weights, SizeIs(1));
  EXPECT_THAT(Floats(weights.begin()->second), ElementsAre(2, -6, 4, 2));

  const std::string graph = testing::TempDir() + "layer.json", file = graph + ".safetensors";
  EXPECT_THAT(SaveWithWeights(program, graph, weights, graph).ToString(), HasSubstr("overwrite"));
  ASSERT_TRUE(SaveWithWeights(program, graph, weights, file).ok());
  const absl::StatusOr<Runner> runner = Runner::Create(*Program::Load(graph), *LoadTensors(file));
  ASSERT_TRUE(runner.ok()) << runner.status();
  std::vector<std::jthread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([&] {
      EXPECT_THAT(Floats(runner->Run(Inputs())->results.at("0")), ElementsAre(6, 0, 8, 4));
    });
  }
}

TEST(WeightsTest, RunsABackward) {
  const Runner runner = *Runner::Create(*Program::Parse(kLayer), Weights(), {{"training", "true"}});
  EXPECT_THAT(Floats(runner.Run(Inputs())->gradients.at("fc.weight")), ElementsAre(2, 6, 0, 4));
}

TEST(WeightsTest, AFailureChangesNeitherProgramNorWeights) {
  Program program = *Program::Parse(kLayer);
  const std::string before = program.ToJson();
  HostTensors weights = Weights();
  EXPECT_THAT(RunPassesAndFold(program, weights, {{"legalize", "relu,"}}).status().ToString(),
              HasSubstr("cannot legalize"));
  EXPECT_EQ(program.ToJson(), before);
  EXPECT_THAT(Floats(weights.at("fc.weight")), ElementsAre(1, 2, -3, 1));
}

TEST(WeightsTest, NamesATensorThatDoesNotFit) {
  const Program program = *Program::Parse(kLayer);
  EXPECT_THAT(Runner::Create(program, {}).status().ToString(), HasSubstr("'fc.weight'"));
  const Runner runner = *Runner::Create(program, Weights());
  const auto error_of = [&](const HostTensor& x) {
    return runner.Run({{"x", x}}).status().ToString();
  };
  EXPECT_THAT(error_of(HostTensor::Of<float>({1}, {2, 2})), HasSubstr("'x': float32[2, 2] takes"));
  EXPECT_THAT(error_of(HostTensor::Of<float>({1}, {1, 1})), HasSubstr("'x': wrong shape"));
  EXPECT_THAT(error_of({.shape = {-1, -2}}), HasSubstr("negative"));
}

TEST(LegalizeTest, TheResultChecksAgainstAGraphThatHadGradients) {
  Program program = *Program::Parse(kLayer);
  ASSERT_TRUE(RunPasses(program, {{"legalize", "mul,matmul,permute,clamp"}}).ok());
  EXPECT_THAT(program.ToText(), HasSubstr("matmul"));
  EXPECT_THAT(Check(*Program::Parse(kLayer), program)->differences, IsEmpty());
}

TEST(DescriptionTest, HasAllThatTheFileHas) {
  const Program program = *Program::Parse(R"(
    graphopt 1 pre_grad  numerics reassociating  meta "{\"owner\":1}"
    graph(x: f32[2], b: f32[2] @buffer) {
      c: f32[2] = attribute "table" [1.0, 2.0]
      y: f32[2] = mylib.step(x, b) @writes(b) @random @at("m.py", 3, module="blocks.0") @meta("[1]")
      z = add_(y, c)
      f = attribute "inner"
      r: f32[2] = mylib.apply(f, z)
      return r
      subgraph "inner"(p: f32[2]) { q = relu(p)  return q }
    })");
  const ProgramDescription described = program.Describe();
  EXPECT_EQ(Program::Build(described)->ToJson(), program.ToJson());
  const std::vector<NodeDescription>& nodes = described.nodes;
  EXPECT_EQ(nodes[1].role, "buffer");
  EXPECT_THAT(*nodes[2].value, SizeIs(2));
  EXPECT_THAT(nodes[3].effects->writes, ElementsAre("b"));
  EXPECT_EQ(nodes[3].location.module, "blocks.0");
  EXPECT_THAT(nodes[4].known_effects->writes, ElementsAre("y"));
  EXPECT_FALSE(nodes[6].known_effects);
  EXPECT_THAT(described.subgraphs.at(0).nodes, SizeIs(3));
}

}  // namespace
}  // namespace graphopt
