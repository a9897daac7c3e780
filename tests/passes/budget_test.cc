// The memory planner on small pairs, where every plan can be tried.

#include <cmath>
#include <random>

#include "api/job.h"
#include "passes/budget/chunks.h"
#include "passes/budget/planner.h"
#include "pipeline/configuration.h"
#include "rewrite/memory_budget.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

Job RunOn(Module& module, const Assignments& options) {
  Assignments all = {{"verify_each", "true"}};
  all.insert(all.end(), options.begin(), options.end());
  return RunJob(module, BuiltInCatalog(), Configure(BuiltInCatalog().registry, all));
}

Module Differentiated(std::string_view text) {
  Module module = Parse(text);
  RunOn(module, {{"training", "true"}, {"passes", "lower,differentiate,cleanup,recompute_saved"}});
  return module;
}

// The planner's view of a pair as it stands.
struct Viewer {
  explicit Viewer(Module pair)
      : module(std::move(pair)),
        settings(Configure(BuiltInCatalog().registry, {})),
        context(module, *BuiltInCatalog().ops, BuiltInCatalog().registry, settings, {}) {
    context.SetRunning({BuiltInCatalog().registry.FindPass("plan_memory")});
  }

  double Peak() {
    const TrainingStep step(context);
    return Timeline(step, step.PresentPlan(), Timeline::Reuse::kNone).peak();
  }

  Module module;
  Settings settings;
  PassContext context;
};

struct Planned {
  Module module;
  std::vector<std::string> codes;
};

// Expects the same results and gradients.
Planned Fit(const Module& pair, const std::string& budget) {
  Planned planned{pair};
  const Job job = RunOn(planned.module, {{"passes", "plan_memory"}, {"memory_budget", budget}});
  for (const Remark& remark : job.pipeline.remarks) planned.codes.emplace_back(remark.code);
  const Comparison comparison =
      CompareAsPrograms(BuiltInCatalog(), pair, planned.module, Numerics::kReassociating, 1);
  EXPECT_THAT(comparison.differences, IsEmpty());
  EXPECT_THAT(comparison.unchecked, IsEmpty());
  return planned;
}

// `layer` makes h{1} from h{0} and the weight w{1}, whose widths are those of neighbouring layers.
std::string Layers(std::string_view layer, const std::vector<int>& widths,
                   std::string_view rows = "64") {
  std::string inputs = fmt::format("h0: f32[{}, {}]", rows, widths.front()), body;
  for (size_t i = 1; i < widths.size(); ++i) {
    inputs += fmt::format(", w{}: f32[{}, {}] grad @parameter", i, widths[i - 1], widths[i]);
    body += fmt::format(fmt::runtime(layer), i - 1, i) + "\n";
  }
  return fmt::format("graph({}) {{ {} y = sum(h{})  return y }}", inputs, body, widths.size() - 1);
}

constexpr std::string_view kSines = "a{1} = mm(h{0}, w{1})  h{1} = sin(a{1})";

std::string Classifier(std::string_view rows, std::string_view dtype = "f32") {
  return fmt::format(R"(graph(x: {1}[{0}, 4] grad, w: {1}[4, 48] grad @parameter, t: i64[{0}]) {{
    z = mm(x, w)  y = cross_entropy_loss(z, t)  return y }})",
                     rows, dtype);
}

TEST(MemoryBudgetTest, ReadsSizesAndFractionsAsPeopleWriteThem) {
  using Kind = MemoryBudget::Kind;
  for (const auto& [text, kind, amount] :
       std::vector<std::tuple<std::string, Kind, double>>{{"600MB", Kind::kBytes, 6e8},
                                                          {" 1.5 gib ", Kind::kBytes, 1.5 * 0x1p30},
                                                          {"6\u00a0GB", Kind::kBytes, 6e9},
                                                          {"4096", Kind::kBytes, 4096},
                                                          {"0.4", Kind::kFraction, 0.4},
                                                          {"40%", Kind::kFraction, 0.4},
                                                          {"1", Kind::kFraction, 1},
                                                          {"Min", Kind::kLeast, 0}}) {
    EXPECT_EQ(MemoryBudget::Parse(text).kind, kind) << text;
    EXPECT_DOUBLE_EQ(MemoryBudget::Parse(text).amount, amount) << text;
  }
  for (const char* text : {"0", "-1GB", "1.5", "6G", "120%", "nan", "infGB", "MB", "true", "0,4"})
    EXPECT_THROW(MemoryBudget::Parse(text), Invalid) << text;
}

TEST(PlanMemoryTest, RecomputesNothingWithinAGenerousBudget) {
  const Planned planned = Fit(Differentiated(Layers(kSines, std::vector(7, 8))), "1GB");
  EXPECT_THAT(planned.codes, Contains("fits-budget"));
  EXPECT_THAT(planned.codes, Not(Contains("recompute")));
}

TEST(PlanMemoryTest, ALowerBudgetNeverPeaksHigher) {
  const Module pair = Differentiated(Layers(kSines, {8, 16, 8, 24, 8, 8, 16, 8, 8, 12, 8}));
  Viewer viewer(pair);
  const MemoryPlanner planner(viewer.context);
  ASSERT_GT(planner.choices().size(), 3);
  double previous = viewer.Peak();
  for (const MemoryPlanner::Choice& choice : planner.choices()) {
    const double peak = Viewer(Fit(pair, SpellBytes(choice.peak + 1)).module).Peak();
    EXPECT_LE(peak, previous);
    EXPECT_LE(peak, 1.01 * choice.peak);
    previous = peak;
  }
}

TEST(PlanMemoryTest, NamesTheLeastBudgetWhichThenFits) {
  const Module pair = Differentiated(Layers(kSines, std::vector(7, 8)));
  Viewer viewer(pair);
  const std::string least = SpellBytes(MemoryPlanner(viewer.context).choices().back().peak);
  EXPECT_THAT([&] { Fit(pair, "100B"); },
              testing::ThrowsMessage<Invalid>(HasSubstr("the least that can is " + least)));
  EXPECT_THAT(Fit(pair, least).codes, Contains("recompute"));
}

TEST(PlanMemoryTest, KeepsASquareRootOfALongChain) {
  constexpr int kLayers = 200;
  Viewer viewer(Differentiated(Layers(kSines, std::vector(kLayers + 1, 2), "4096")));
  const TrainingStep step(viewer.context);
  const double buffers = Descent(step, false).stops().back().peak / (4096 * 2 * 4);

  EXPECT_LT(buffers, 3.5 * std::sqrt(kLayers));  // The best is twice the root.
}

TEST(PlanMemoryTest, RunsLogitsAndTheirLossInChunks) {
  for (const std::string& graph : {Classifier("64"), Classifier("61"), Classifier("64", "bf16"),
                                   "symbol n(min=2, example=64)\n" + Classifier("n")}) {
    const Module pair = Differentiated(graph);
    const Planned planned = Fit(pair, "min");
    EXPECT_THAT(planned.codes, Contains("chunks")) << graph;
    EXPECT_LT(Viewer(planned.module).Peak(), 0.3 * Viewer(pair).Peak()) << graph;
  }
}

TEST(PlanMemoryTest, MakesNoChunksOfRowsThatInteract) {
  const Module pair = Differentiated(R"(graph(x: f32[48, 4], w: f32[4, 48] grad @parameter) {
    z = mm(x, w)  a = softmax(z, 0)  b = softmax(a, 1)  c = softmax(b, 0)  y = amax(c)  return y })");
  Viewer viewer(pair);
  RunInChunks(viewer.context, 100);
  for (const NodeId id : viewer.module.graph.nodes()) {
    if (OpName(viewer.module.graph, id) != "_softmax") continue;
    const NodeCall softmax(viewer.module.graph, id);
    EXPECT_EQ(softmax.input().shape[softmax.axis("dim")], 48);
  }
  Fit(pair, "min");
}

TEST(PlanMemoryTest, RepeatsADropoutWithItsMask) {
  const Module pair = Differentiated(
      Layers("a{1} = mm(h{0}, w{1})  b{1} = sin(a{1})  h{1} = dropout(b{1}, 0.5, True)",
             std::vector(7, 8)));
  const Planned planned = Fit(pair, "min");
  EXPECT_THAT(planned.codes, Contains("recompute"));
  EXPECT_THAT(OpsOf(planned.module.backward->graph), Not(Contains("native_dropout")));
}

TEST(PlanMemoryTest, KeepsWhatIsDrawnAtRandom) {
  const Module pair = Differentiated(Layers(
      "a{1} = mm(h{0}, w{1})  r{1} = rand_like(a{1})  h{1} = mul(a{1}, r{1})", std::vector(5, 8)));
  const Planned planned = Fit(pair, "min");
  EXPECT_THAT(planned.codes, Contains("cannot-recompute"));
  EXPECT_THAT(OpsOf(planned.module.backward->graph), Not(Contains("rand_like")));
}

TEST(PlanMemoryTest, SavesOnlyTheSignsOfARelu) {
  const Planned planned = Fit(Parse(R"(graphopt 1 post_grad
    forward(x: f32[64, 64], w: f32[64, 64] @parameter) {
      h = relu(x)  r = rand_like(x)  a = add(h, r)  b = mm(a, w)  y = sum(b)  return y }
    backward(h: f32[64, 64], w: f32[64, 64], dy: f32[]) {
      e = expand(dy, [256, 64])  t = permute(w, [1, 0])  g = mm(e, t)  m = mm(g, t)  k = slice(m, 0, 0, 64)
      dx = threshold_backward(k, h, 0)  return dx, None }
    saved h -> h  saved w -> w  tangents(dy))"),
                              "min");
  EXPECT_THAT(planned.codes, Contains("signs"));
}

TEST(PlanMemoryTest, SavesNoInputThatTheCallerMayRefill) {
  const Module pair = Differentiated(R"(graph(x: f32[64, 8], w: f32[8, 8] grad @parameter) {
    a = cumsum(x, 0)  b = mm(a, w)  c = sin(b)  d = mm(c, w)  y = sum(d)  return y })");
  const Module planned = Fit(pair, "min").module;
  for (size_t i = 0; i < planned.backward->saved.size(); ++i)
    EXPECT_NE(planned.graph.label(planned.saved_value(i)).name, "x");
}

// Tries every choice of kept buffers, for chains of random widths.
TEST(PlanMemoryTest, TheGreedyPlansAreNearTheBest) {
  std::mt19937 random(1);
  int missed_peaks = 0;
  double worst_time = 1, worst_peak = 1, sum = 0, count = 0;
  for (int trial = 0; trial < 40; ++trial) {
    std::vector<int> widths(7);
    for (int& width : widths) width = 32 << random() % 4;
    Viewer viewer(Differentiated(Layers(kSines, widths, "8192")));
    const TrainingStep step(viewer.context);
    std::vector<int> free;
    for (int index = 0; index < step.forward_buffers; ++index) {
      const TrainingStep::Buffer& buffer = step.buffers[index];
      if (buffer.can_repeat && buffer.can_keep && !step.calls[buffer.maker].recomputation)
        free.push_back(index);
    }
    std::vector<std::pair<double, double>> all;
    for (uint32_t bits = 0; bits < 1U << free.size(); ++bits) {
      Plan plan = step.PresentPlan();
      for (size_t i = 0; i < free.size(); ++i)
        plan[free[i]] = (bits >> i & 1) != 0 ? Carry::kRecompute : Carry::kKeep;
      const Timeline timeline(step, plan);
      all.emplace_back(timeline.peak(), timeline.seconds);
    }
    const Descent descent(step, false);
    const double excess = descent.stops().back().peak / std::ranges::min(all).first;
    worst_peak = std::max(worst_peak, excess);
    missed_peaks += excess > 1.001;
    for (const Descent::Stop& stop : descent.stops()) {
      double best = INFINITY;
      for (const auto& [peak, seconds] : all)
        best = peak <= stop.peak ? std::min(best, seconds) : best;
      worst_time = std::max(worst_time, stop.seconds / best);
      sum += stop.seconds / best;
      ++count;
    }
  }
  std::cout << fmt::format(
      "time: {:.3f} on average, {:.3f} at worst; least peak: {:.3f} at worst\n", sum / count,
      worst_time, worst_peak);
  EXPECT_LT(sum / count, 1.02);
  EXPECT_LT(worst_time, 1.15);
  // In one chain only a recomputed value, which can be overwritten, reaches the least.
  EXPECT_LE(missed_peaks, 1);
  EXPECT_LT(worst_peak, 1.25);
}

}  // namespace
}  // namespace graphopt
