#include <gmock/gmock.h>

#include "ir/error.h"
#include "ir/module.h"

namespace graphopt {
namespace {

const Size kN = Size::Of({"n"});
const Size kM = Size::Of({.name = "m", .min = 2, .max = 10});

TEST(SizeTest, EqualPolynomialsHaveOneForm) {
  EXPECT_EQ((kN + 1) * (kN - 1), kN * kN - 1);
  EXPECT_EQ(kN * kM - kM * kN, 0);
  EXPECT_EQ((kM * 2 - kN * kM + 3).ToString(), "2*m - m*n + 3");
}

TEST(SizeTest, ProofsUseRangesAndAdmitIgnorance) {
  EXPECT_EQ(ProveLessEqual(2, kM), Truth::kYes);
  EXPECT_EQ(ProveLessEqual(11, kM), Truth::kNo);
  EXPECT_EQ(ProveLessEqual(3, kM), Truth::kUnknown);
  EXPECT_EQ(ProveEqual(kN, kN + 1), Truth::kNo);
  EXPECT_EQ(ProveEqual(kN, kM), Truth::kUnknown);
  EXPECT_EQ(Min(kM, 20), kM);
  EXPECT_EQ(Max(kN, kM), Max(kM, kN));
}

TEST(SizeTest, DividesExactlyOrNotAtAll) {
  EXPECT_EQ(ExactDiv(kN * kM * 6, kM * 2), kN * 3);
  EXPECT_EQ(ExactDiv((kN - 4) * 3, kN - 4), Size(3));
  EXPECT_EQ(ExactDiv(kN * 3, 2), std::nullopt);
  EXPECT_EQ(FloorDiv(kN * 4 + 3, 2), kN * 2 + 1);
  EXPECT_EQ(Mod(kN * 4 + 3, 2), 1);
}

TEST(SizeTest, SimplifiedDivisionsAgreeWithPythonAtEveryValue) {
  const auto floor_div = [](int64_t a, int64_t b) { return std::floor(1.0 * a / b); };
  for (int64_t n = 0; n < 9; ++n) {
    const auto at_n = [&](const Symbol&) { return n; };
    for (const int64_t divisor : {-3, -1, 1, 2, 5}) {
      for (const int64_t offset : {-7, 0, 4}) {
        const Size size = kN * kN * 10 + kN * 3 + offset;
        const int64_t value = 10 * n * n + 3 * n + offset;
        EXPECT_EQ(FloorDiv(size, divisor).Evaluate(at_n), floor_div(value, divisor));
        EXPECT_EQ(Mod(size, divisor).Evaluate(at_n), value - divisor * floor_div(value, divisor));
      }
    }
  }
}

TEST(SizeTest, OverflowAndDivisionByZeroAreErrors) {
  EXPECT_THROW(Size(INT64_MAX) + 1, Invalid);
  EXPECT_THROW(kN * INT64_MAX * 2, Invalid);
  EXPECT_THROW(FloorDiv(kN, 0), Invalid);
}

TEST(SizeTest, ProofsDoNotRoundLargeBounds) {
  constexpr int64_t kLastExact = int64_t{1} << 53;
  const Size size = Size::Of({.name = "n", .max = kLastExact + 1});
  EXPECT_EQ(ProveLessEqual(size, kLastExact), Truth::kUnknown);
  EXPECT_EQ(ProveLessEqual(size + INT64_MAX, -1), Truth::kUnknown);
  EXPECT_EQ(ProveLessEqual(size, 2 * kLastExact), Truth::kYes);
}

TEST(TypeTest, OnlyStridesThatAddressSomethingCount) {
  const Type row = Type::Tensor(DType::kFloat32, {1, 4});
  Type other = row;
  other.strides = {99, 1};
  EXPECT_TRUE(SameStrides(row, other));
  other.strides = {4, 2};
  EXPECT_FALSE(SameStrides(row, other));
}

TEST(TypeTest, FindsTheOrderOfDenseTensorsOnly) {
  Type type = Type::Tensor(DType::kFloat32, {kN, 3, 5});
  type.strides = StridesInOrder(type.shape, {2, 0, 1});
  EXPECT_EQ(DenseOrder(type), (std::vector{2, 0, 1}));
  type.strides = {30, 10, 1};
  EXPECT_EQ(DenseOrder(type), std::nullopt);
}

TEST(GraphTest, OrderSurvivesManyInsertionsAtOnePlace) {
  Graph graph;
  graph.Insert({}, {}, {});
  NodeId anchor = graph.Insert({}, {}, {});
  for (int i = 0; i < 5000; ++i) anchor = graph.Insert({}, {}, {}, anchor);
  for (NodeId id = graph.first(); graph.next(id); id = graph.next(id)) {
    ASSERT_TRUE(graph.Precedes(id, graph.next(id)));
  }
}

TEST(GraphTest, UseListsFollowReplacementAndErasure) {
  const Type type;
  Graph graph;
  const ValueId a = graph.result(graph.Insert({}, {}, {&type}));
  const ValueId b = graph.result(graph.Insert({}, {}, {&type}));
  const NodeId user = graph.Insert({}, {a, b, a}, {});
  graph.ReplaceUses(a, b);
  EXPECT_FALSE(graph.has_uses(a));
  EXPECT_EQ(graph.num_uses(graph.producer(b)), 3);
  EXPECT_EQ(graph.operand(user, 2), b);
  graph.Erase(user);
  EXPECT_FALSE(graph.has_uses(b));
}

TEST(GraphTest, ErasedResultsNeverShowTheLabelsOfLaterOnes) {
  const Type type;
  Graph graph;
  const auto add_pair = [&](OriginId origin) {
    return graph.Insert({.returns_tuple = true, .label = {.origin = origin}}, {}, {&type, &type});
  };
  const NodeId committed = add_pair({0});
  graph.label(graph.result(committed, 1)).name = "old";
  graph.Erase(committed);
  const NodeId tried = add_pair({});
  graph.Erase(tried);
  graph.label(graph.result(add_pair({1}), 1)).name = "new";
  EXPECT_EQ(graph.label(graph.result(committed, 1)).name, "old");
  EXPECT_EQ(graph.label(graph.result(tried, 1)).name, "");
}

}  // namespace
}  // namespace graphopt
