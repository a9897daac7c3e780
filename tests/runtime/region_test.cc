// The public API.
#include "graphopt/region.h"

#include <gmock/gmock.h>

#include <thread>

#include "tests/runtime/buffers.h"

namespace graphopt {
namespace {

using testing::HasSubstr;

constexpr std::string_view kNetwork =
    R"(graph(x: f32[n, 64], u: f32[96, 64], v: f32[2, 96], unused: f32[3]) {
  h = linear(x, u)  t = tanh(h)  y = linear(t, v)  return y })";
constexpr int64_t kManyRows = 1000;

struct RegionTest : testing::Test {
  RegionTest() {
    for (const Dims& shape : shapes) operands.push_back(Floats(shape, rng).Fill(rng));
    tangents.push_back(Floats({kManyRows, 2}, rng).Fill(rng));
    operand_views = ViewsOf(operands);
  }

  // The result, and then the gradients.
  std::vector<Elements> Step(const ThreadPool& pool) {
    std::mt19937 layouts;
    std::vector<Floats> results = {{{kManyRows, 2}, layouts}}, gradients;
    gradients.reserve(shapes.size());
    for (const Dims& shape : shapes) gradients.emplace_back(shape, layouts);
    EXPECT_TRUE(region.Forward(operand_views, ViewsOf(results), pool).ok());
    EXPECT_TRUE(region.Backward(operand_views, ViewsOf(tangents), ViewsOf(gradients), pool).ok());
    std::vector<Elements> all = {results[0].Read()};
    for (Floats& gradient : gradients) all.push_back(gradient.Read());
    return all;
  }

  const Region region = Region::Compile(kNetwork).value();
  const std::vector<Dims> shapes = {{kManyRows, 64}, {96, 64}, {2, 96}, {3}};
  std::mt19937 rng;
  std::vector<Floats> operands, tangents;
  std::vector<TensorView> operand_views;
};

TEST_F(RegionTest, ThreadsShareTheTilesAndGiveTheSameBitsOnEveryRun) {
  int most_parts = 0;
  const ThreadPool pool{3, [&](int parts, const std::function<void(int)>& part) {
                          most_parts = std::max(most_parts, parts);
                          std::vector<std::jthread> threads(parts);
                          for (int i = 0; i < parts; ++i) threads[i] = std::jthread(part, i);
                        }};
  const std::vector<Elements> alone = Step({}), shared = Step(pool);
  EXPECT_EQ(most_parts, 3);
  EXPECT_EQ(shared, Step(pool));
  for (size_t i = 0; i < alone.size(); ++i)
    EXPECT_THAT(shared[i], testing::Pointwise(testing::DoubleNear(1e-3), alone[i]));
  EXPECT_THAT(alone.back(), testing::Each(0));
}

TEST_F(RegionTest, SeveralThreadsMayCallOneRegion) {
  std::array<std::vector<Elements>, 4> found;
  {
    std::vector<std::jthread> threads;
    threads.reserve(found.size());
    for (std::vector<Elements>& each : found) threads.emplace_back([&] { each = Step({}); });
  }
  EXPECT_THAT(found, testing::Each(Step({})));
}

TEST_F(RegionTest, LooksUpRowsAndRefusesAnIndexOutOfRange) {
  const Region lookup =
      Region::Compile("graph(t: f32[3, 2], i: i64[n]) { y = embedding(t, i)  return y }").value();
  std::array<float, 6> table = {0, 1, 2, 3, 4, 5}, found = {}, gradient = {};
  std::array<int64_t, 3> indices = {2, 0, 2};
  const std::array<int64_t, 2> shape = {3, 2}, strides = {2, 1};
  const auto matrix = [&](std::array<float, 6>& floats) {
    return TensorView{floats.data(), TensorView::Element::kFloat32, 2, shape.data(),
                      strides.data()};
  };
  const std::array in = {matrix(table), TensorView{indices.data(), TensorView::Element::kInt64, 1,
                                                   shape.data(), &strides[1]}};
  ASSERT_TRUE(lookup.Forward(in, {matrix(found)}).ok());
  EXPECT_THAT(found, testing::ElementsAre(4, 5, 0, 1, 4, 5));
  ASSERT_TRUE(lookup.Backward(in, {matrix(table)}, {matrix(gradient), {}}).ok());
  EXPECT_THAT(gradient, testing::ElementsAre(2, 3, 0, 0, 4, 6));
  indices[1] = 3;
  EXPECT_THAT(std::string(lookup.Forward(in, {matrix(found)}).message()),
              HasSubstr("out of range"));
}

TEST_F(RegionTest, RefusesTensorsThatDoNotFit) {
  std::vector<Floats> results = {{{kManyRows - 1, 2}, rng}};
  const auto error = [&] {
    return std::string(region.Forward(operand_views, ViewsOf(results)).message());
  };
  EXPECT_THAT(error(),
              HasSubstr("result 0 must be f32[n, 2] for 1000 rows, but has the shape [999, 2]"));
  operand_views[1].element = TensorView::Element::kBFloat16;
  EXPECT_THAT(error(), HasSubstr("operand 1 must be f32[96, 64]"));
  operand_views[0].data = nullptr;
  EXPECT_THAT(error(), HasSubstr("operand 0 has no memory"));
  operand_views.pop_back();
  EXPECT_THAT(error(), HasSubstr("has 4 operands, not 3"));
}

TEST_F(RegionTest, RefusesABodyThatItCannotRun) {
  for (const auto& [calls, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {"y = softmax(x, 0)", "mixes the rows"},
           {"s = sum(x, [0])  y = add(x, s)", "mixes the rows"},
           {"t = permute(x, [1, 0])  y = reshape(t, [-1, 4])", "mixes the rows"},
           {"y = cumsum(x, 1)", "no kernel for cumsum"},
           {"c = cat([x, x], 1)  y = _softmax_backward_data(c, x, 1, torch.float32)", "do not fit"},
           {"y = relu_(x)", "without effects"},
           {"y = expand(x, [2000000, -1, 4])", "too large"},
           {"y = to(x, torch.float64)", "float32, bfloat16 and bool"}}) {
    const absl::Status status =
        Region::Compile(fmt::format("graph(x: f32[n, 4]) {{ {}  return y }}", calls)).status();
    EXPECT_THAT(std::string(status.message()), HasSubstr(cause)) << calls;
  }
}

}  // namespace
}  // namespace graphopt
