// The rules themselves are held to finite differences and to PyTorch in tests/python.
#include <regex>

#include "api/job.h"
#include "explain/provenance.h"
#include "formats/text.h"
#include "passes/passes.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

Module Train(std::string_view text, Assignments assignments = {{"passes", "differentiate"}}) {
  Module module = Parse(text);
  assignments.insert(assignments.end(), {{"training", "true"}, {"verify_each", "true"}});
  RunJob(module, BuiltInCatalog(), Configure(BuiltInPasses(), assignments));
  return module;
}

std::string RefusalOf(std::string_view text, const Assignments& assignments = {}) {
  try {
    Train(text, assignments);
  } catch (const Invalid& error) {
    return error.what();
  }
  return "";
}

TEST(DifferentiateTest, SavesWhatTheRulesRead) {
  const Module module = Train("graph(x: f32[4] grad) { y = exp(x)  return y }");
  EXPECT_EQ(module.stage, Stage::kPostGrad);
  EXPECT_THAT(OpsOf(module.backward->graph), ElementsAre("mul.Tensor"));
  ASSERT_EQ(module.backward->saved.size(), 1);
  EXPECT_EQ(module.saved_value(0), ValueNamed(module.graph, "y"));
}

TEST(DifferentiateTest, TellsNoGradientFromOneOfZeros) {
  const Module module = Train(R"(graph(a: f32[4] grad, b: f32[4] grad, c: f32[4]) {
    f = floor(a)  d = detach(b)  y = add(f, c)  return y, d })");
  EXPECT_THAT(OpsOf(module.backward->graph), ElementsAre("zeros"));
  EXPECT_THAT(PrintText(module), HasSubstr("return [zeros, None, None]"));
  EXPECT_TRUE(module.backward->tangents[0]);
  EXPECT_FALSE(module.backward->tangents[1]);
}

TEST(DifferentiateTest, BackwardNodesDescendFromTheNodeThatTheyDifferentiate) {
  const Module module = Train("graph(x: f32[4] grad) { t = tanh(x)  y = neg(t)  return y }");
  const Graph& backward = module.backward->graph;
  Provenance provenance(module.origins);
  std::vector<std::string_view> sources;
  for (const NodeId id : backward.nodes()) {
    if (!backward[id].is_call()) continue;
    for (const OriginId source : provenance.SourcesOf(backward[id].label.origin)) {
      sources.push_back(module.origins[source].node);
    }
  }
  EXPECT_THAT(sources, ElementsAre("y", "t"));
}

TEST(DifferentiateTest, TheBackwardOfABatchIsBatched) {
  constexpr std::string_view kText =
      R"(graph(x: f32[n, 8] grad, u: f32[4, 8] grad, v: f32[4, 8] grad, w: f32[4, 8] grad) {
    p = linear(x, u)  q = linear(x, v)  r = linear(x, w)
    a = tanh(p)  b = tanh(q)  c = tanh(r)  y = cat([a, b, c], 1)  return y })";
  const Module module = Train(kText, {});
  EXPECT_EQ(std::ranges::count(OpsOf(module.backward->graph), "mm"), 2);
  const Comparison comparison =
      CompareAsPrograms(BuiltInCatalog(), Parse(kText), module, module.numerics, 0);
  EXPECT_THAT(comparison.differences, IsEmpty());
  EXPECT_EQ(comparison.compared, 5);
}

TEST(DifferentiateTest, AnInputThatIsOverwrittenIsSavedAsACopy) {
  const Module module =
      Train("graph(x: f32[4] grad, s: f32[4]) { y = mul(x, s)  w = add_(s, 1)  return y }");
  EXPECT_THAT(OpsOf(module.graph), ElementsAre("mul.Tensor", "clone", "add.Tensor", "copy_"));
}

TEST(DifferentiateTest, RunsBeforeAListedPassThatNeedsAPair) {
  const Module module = Train("graph(x: f32[8] grad) { y = dropout(x, 0.5, True)  return y }",
                              {{"passes", "pack_masks"}});
  EXPECT_EQ(module.graph.type(module.saved_value(0)).dtype, DType::kUInt8);
}

TEST(DifferentiateTest, FollowsAGpusAttentionWhoseTypeTheGraphLacks) {
  const Module module = Train(R"(graph(q: f32[1, 2, 4, 8] on mps grad) {
    a = scaled_dot_product_attention(q, q, q)  b = .mul(a, 2)  y = dropout(b, 0.5, True)  return y })");
  EXPECT_THAT(OpsOf(module.backward->graph),
              testing::IsSupersetOf({"native_dropout_backward", "_softmax_backward_data"}));
}

TEST(DifferentiateTest, NamesWhatItCannotDifferentiate) {
  EXPECT_THAT(RefusalOf("graph(x: f32[4] grad) { y: f32[4] = lib.f(x) @pure  return y }"),
              HasSubstr("node 'y', a call of lib.f: it has no derivative rule"));
  EXPECT_THAT(
      RefusalOf(
          "graph(x: f32[4] grad, s: f32[4]) { t: f32[4] = lib.f(s)  y = mul(x, t)  return y }"),
      HasSubstr("it may write in place"));
  EXPECT_THAT(RefusalOf("graph(x: f32[4] grad, s: f32[4]) { y = add_(s, x)  return y }"),
              HasSubstr("it changes an input"));
  EXPECT_THAT(RefusalOf("graph(x: f32[4] grad, z: complex64[4]) { y = mul(x, z)  return y }"),
              HasSubstr("would be complex"));
  EXPECT_THAT(RefusalOf("graph(x: f32[4]) { y = exp(x)  return y }"), HasSubstr("requires_grad"));
  EXPECT_THAT(RefusalOf("graph(x: f32[4] grad) { return x }", {{"until", "pre_grad"}}),
              HasSubstr("cannot stop in the stage pre_grad"));
}

TEST(DifferentiateTest, EveryOpThatIsEvaluatedHasARuleOrNeedsNone) {
  std::vector<std::string> without;
  for (const Op& op : OpTable::BuiltIn().all()) {
    const bool has_rule =
        !op.derivatives.empty() || op.expansion() || op.training_form || op.functional != nullptr;
    const bool is_second_order = op.name.find("_backward") != std::string::npos;
    const bool takes_tensors = std::ranges::any_of(op.schema.parameters, [](const Parameter& each) {
      return each.kind <= Parameter::Kind::kTensorLike;
    });
    const bool gives_no_floats = std::regex_search(
        op.name,
        std::regex(
            R"(^((eq|ne|[lg][te]|any|all)\b|is|logical_|bitwise_|arg|sym_|_assert|nonzero|resize_|item|_local_scalar))"));
    if (op.kernel && takes_tensors && op.differentiable_results > 0 && !has_rule &&
        !is_second_order && !gives_no_floats) {
      without.push_back(op.name);
    }
  }
  // docs/training.md lists those that people write. Only Inductor makes the rest, after autograd.
  EXPECT_THAT(without,
              testing::UnorderedElementsAre("_scaled_mm", "_embedding_bag_forward_only",
                                            "_unsafe_masked_index_put_accumulate",
                                            "prims._low_memory_max_pool_with_offsets",
                                            "prims._low_memory_max_pool_offsets_to_indices"));
}

}  // namespace
}  // namespace graphopt
