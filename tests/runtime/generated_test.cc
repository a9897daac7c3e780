// Generated regions against the evaluator, on each instruction set. GRAPHOPT_REGIONS sets how many.
#include <absl/strings/str_replace.h>

#include <cmath>
#include <cstdlib>

#include "api/boundary.h"
#include "eval/interpreter.h"
#include "runtime/body.h"
#include "tests/runtime/buffers.h"
#include "tests/runtime/generator.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using Outcomes = std::vector<std::optional<Elements>>;  // The results, and then the gradients.

class Case {
 public:
  Case(const std::string& text, int64_t rows, std::mt19937& rng)
      : body_(text), rng_(rng), rows_(rows) {
    for (const Type& type : body_.operands()) operands_.push_back(Allocate(type).Fill(rng));
    for (const Type& type : body_.results()) tangents_.push_back(Allocate(type).Fill(rng));
  }

  Outcomes Evaluate(const Module& pair) {
    Interpreter interpreter(OpTable::BuiltIn(), pair, {}, 0, {}, nullptr);
    Inputs inputs;
    for (size_t i = 0; i < operands_.size(); ++i)
      inputs.placeholders.push_back(ValueOf(operands_[i], body_.operands()[i]));
    const Returned forward = interpreter.Run(pair.graph, inputs);
    const auto& [graph, saved, tangents] = pair.backward.value();
    std::map<NodeId, Value> given;
    for (size_t i = 0; i < saved.size(); ++i)
      given[saved[i]] = forward.operands[forward.leaves.size() + i];
    for (size_t i = 0; i < tangents.size(); ++i)
      given[tangents[i]] = ValueOf(tangents_[i], body_.results()[i]);
    inputs.placeholders.clear();
    for (const NodeId id : Placeholders(graph)) inputs.placeholders.push_back(given.at(id));
    Outcomes outcomes;
    for (const Returned& returned : {forward, interpreter.Run(graph, inputs)}) {
      for (const Value& leaf : returned.leaves) {
        EXPECT_EQ(leaf.gap, nullptr) << leaf.gap->reason;
        outcomes.push_back(leaf.type.is_tensor() ? std::optional(leaf.tensor.Read())
                                                 : std::nullopt);
      }
    }
    return outcomes;
  }

  Outcomes Run(const tiles::Kernels& kernels, bool has_stash) {
    std::vector<Floats> results, gradients;
    tiles::Flags is_wanted;
    for (const Type& type : body_.results()) results.push_back(Allocate(type));
    for (const Type& type : body_.operands()) {
      gradients.push_back(Allocate(type));
      is_wanted.push_back(type.requires_grad);
    }
    const std::vector<TensorView> operands = ViewsOf(operands_);
    const auto adjoint =
        body_.Differentiate(is_wanted, tiles::Flags(results.size(), true), has_stash);
    const tiles::Schedule& forward = has_stash ? body_.Train(is_wanted).forward : body_.forward();
    std::vector<float> floats(forward.stash_floats * tiles::CountTiles(rows_), NAN);
    const int64_t size = std::ssize(floats), stride = 1;
    const std::array stash = {
        TensorView{floats.data(), TensorView::Element::kFloat32, 1, &size, &stride}};
    body_.Forward(forward, {operands, {}, ViewsOf(results), {}, stash}, {kernels, {}});
    body_.Backward(*adjoint, {operands, operands, ViewsOf(tangents_), ViewsOf(gradients), stash},
                   rows_, {kernels, {}});
    Outcomes outcomes;
    for (Floats& result : results) outcomes.emplace_back(result.Read());
    for (size_t i = 0; i < gradients.size(); ++i)
      outcomes.push_back(adjoint->is_reached[i] ? std::optional(gradients[i].Read())
                                                : std::nullopt);
    return outcomes;
  }

 private:
  Shape Resolve(Shape shape) const {
    std::ranges::replace_if(shape, [](const Size& size) { return !size.is_constant(); }, rows_);
    return shape;
  }
  Floats Allocate(const Type& type) { return {ToDims(Resolve(type.shape)), rng_}; }
  Value ValueOf(Floats& floats, const Type& type) const {
    Value value = Value::Zeros(Type::Tensor(type.dtype, Resolve(type.shape)));
    value.tensor.Write(floats.Read());
    return value;
  }

  tiles::Body body_;
  std::mt19937& rng_;
  int64_t rows_;
  std::vector<Floats> operands_, tangents_;
};

// Sums cancel, so the error is relative to the largest finite element.
bool IsClose(const std::optional<Elements>& want, const std::optional<Elements>& got) {
  if (!want || !got) return !want && !got;
  double scale = 1;
  for (const double each : *want) scale = std::max(scale, std::isfinite(each) ? std::abs(each) : 0);
  return std::ranges::equal(*want, *got, [&](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) || std::abs(a - b) <= 1e-4 * scale;
  });
}

// A value that rounds to the other side of a kink changes a gradient, but not on fresh data too.
bool Agrees(const std::string& text, const Module& pair, int64_t rows, std::mt19937& rng) {
  Case drawn(text, rows, rng);
  const Outcomes want = drawn.Evaluate(pair);
  return std::ranges::all_of(tiles::SupportedKernels(), [&](const tiles::Kernels& kernels) {
    return std::ranges::equal(want, drawn.Run(kernels, /*has_stash=*/false), IsClose) &&
           std::ranges::equal(want, drawn.Run(kernels, /*has_stash=*/true), IsClose);
  });
}

TEST(GeneratedRegionsTest, MatchTheEvaluator) {
  ASSERT_FALSE(tiles::SupportedKernels().empty());
  const char* asked = std::getenv("GRAPHOPT_REGIONS");
  const int count = asked != nullptr ? std::stoi(asked) : 1000;
  int redrawn = 0;
  for (int seed = 0; seed < count; ++seed) {
    std::mt19937 rng(seed);
    const std::string text = GenerateBody(rng);
    const bool attends = text.find("attention") != std::string::npos;  // It has no empty pair.
    const int64_t rows = std::array{attends ? 2 : 0, 1, 3, 16, 17, 32, 35, 70}[rng() % 8];
    SCOPED_TRACE(fmt::format("seed {}, {} rows:\n{}", seed, rows, text));
    Program program =
        Program::Parse(absl::StrReplaceAll(text, {{"[n", fmt::format("[{}", rows)},
                                                  {", n", fmt::format(", {}", rows)}}))
            .value();
    ASSERT_TRUE(RunPasses(program, {{"passes", "differentiate"}}).ok());
    const Module& pair = ProgramAccess::Unwrap(program);
    if (Agrees(text, pair, rows, rng)) continue;
    ++redrawn;
    EXPECT_TRUE(Agrees(text, pair, rows, rng));
  }
  std::printf("%d of %d regions needed a second draw\n", redrawn, count);
  EXPECT_LE(redrawn, count / 200);
}

}  // namespace
}  // namespace graphopt
