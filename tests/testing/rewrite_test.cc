#include "tests/testing/rewrite_test.h"

#include "analysis/node_call.h"
#include "eval/check.h"
#include "io/files.h"
#include "io/json.h"
#include "io/text.h"
#include "passes/passes.h"
#include "provenance/provenance.h"

namespace graphopt {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Field;
using testing::IsEmpty;
using testing::Not;

PipelineResult RunPasses(Module& module, const Assignments& assignments) {
  return RunPipeline(module, OpTable::BuiltIn(), BuiltInPasses(),
                     Configure(BuiltInPasses(), assignments));
}

// Text that two graphs share if they differ only in names.
std::string Anonymous(Module module) {
  module.stage = Stage::kPreGrad;
  module.numerics = Numerics::kBitExact;
  for (Graph* graph : module.AllGraphs()) {
    size_t count = 0;
    const auto fresh = [&] { return Label{module.pool->Store(fmt::format("v{}", count++))}; };
    for (const NodeId id : graph->nodes()) {
      (*graph)[id].label = fresh();
      if (!(*graph)[id].returns_tuple) continue;
      for (const ValueId result : graph->results(id)) graph->label(result) = fresh();
    }
  }
  return PrintText(module, History::kOmit);
}

std::string NormalForm(std::string_view text) {
  Module module = Parse(text);
  RunPasses(module, {{"passes", "normalize"}});
  return Anonymous(module);
}

}  // namespace

Module Parse(std::string_view text) { return ParseModule(text, OpTable::BuiltIn()); }

std::string ErrorOf(std::string_view text) {
  try {
    Parse(text);
  } catch (const Error& error) {
    return error.what();
  }
  return "accepted";
}

ValueId ValueNamed(const Graph& graph, std::string_view name) {
  for (const NodeId id : graph.nodes()) {
    for (const ValueId result : graph.results(id)) {
      if (graph.label(result).name == name) return result;
    }
  }
  throw std::out_of_range(std::string(name));
}

std::vector<std::string> OpsOf(const Graph& graph) {
  std::vector<std::string> ops;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].is_call())
      ops.emplace_back(graph[id].call != nullptr ? OpName(graph, id) : TargetOf(graph[id]));
  }
  return ops;
}

Module RewriteTest::Optimize(std::string_view text) {
  const Module before = Parse(text);
  Module after = Parse(text);
  result_ = RunPasses(after, assignments_);
  SCOPED_TRACE(PrintText(after));

  const Comparison comparison =
      Compare(OpTable::BuiltIn(), before, after, after.numerics, /*seed=*/1);
  EXPECT_THAT(comparison.differences, IsEmpty());
  if (!allows_unchecked_) {
    EXPECT_THAT(comparison.unchecked, IsEmpty());
    EXPECT_GT(comparison.compared, 0);
  }
  Provenance provenance(after.origins);
  const std::vector<OriginId> live = after.LiveOrigins();
  for (const OriginId origin : live) EXPECT_THAT(provenance.SourcesOf(origin), Not(IsEmpty()));
  const std::vector<Fate> fates = FindFates(after.origins, live);
  for (const OriginId input : before.LiveOrigins()) {
    EXPECT_TRUE(fates[input.index].lives || fates[input.index].removed_by != nullptr)
        << after.origins[input].node;
  }
  Module again = Parse(WriteJson(after));
  RunPasses(again, assignments_);
  EXPECT_EQ(WriteJson(again), WriteJson(after));
  return after;
}

void RewriteTest::ExpectRewrite(std::string_view before, std::string_view after) {
  EXPECT_EQ(NormalForm(WriteJson(Optimize(before))), NormalForm(after));
}

void RewriteTest::ExpectOps(std::string_view before, const std::vector<std::string>& ops) {
  EXPECT_EQ(OpsOf(Optimize(before).graph), ops);
}

void RewriteTest::ExpectUnchanged(std::string_view text) { ExpectRewrite(text, text); }

void RewriteTest::ExpectMissed(std::string_view code, std::string_view text) {
  ExpectUnchanged(text);
  EXPECT_THAT(remarks(),
              Contains(AllOf(Field(&Remark::code, code), Field(&Remark::applied, false))));
}

}  // namespace graphopt
