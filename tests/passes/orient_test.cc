#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

struct OrientTest : RewriteTest {
  OrientTest() : RewriteTest("orient_products,cleanup") { Set("assume_folding", "true"); }

  static std::string Linear(std::string_view input, std::string_view weight) {
    return fmt::format("graph(x: {}, w: {}) {{ y = linear(x, w)  return y }}", input, weight);
  }
  static std::string Column(std::string_view input, std::string_view addend = "f32[3, 1, 1]") {
    return fmt::format(
        "graph(c: {}, x: {}, w: f32[3, 64, 1]) {{ y = baddbmm(c, x, w, beta=2)  return y }}",
        addend, input);
  }
};

TEST_F(OrientTest, CopiesAFrozenWeightIntoRows) {
  ExpectOps(Linear("f32[n, 8]", "f32[4, 8] @parameter"), {"permute", "clone", "permute", "linear"});
}

TEST_F(OrientTest, SharesOneCopyAmongProducts) {
  ExpectOps(R"(graph(x: f32[2, 5, 8], w: f32[2, 8, 8] @parameter) {
    t = permute(w, [0, 2, 1])
    h = bmm(x, t)
    y = matmul(h, t)
    return y
  })",
            {"permute", "clone", "bmm", "matmul"});
}

TEST_F(OrientTest, CopiesNothingThatWouldNotPay) {
  ExpectUnchanged(Linear("f32[n, 8]", "f32[4, 8]"));
  ExpectUnchanged(Linear("f32[1, 8]", "f32[4, 8] @parameter"));
  ExpectUnchanged(Linear("bf16[n, 8]", "bf16[4, 8] @parameter"));
  ExpectUnchanged(Linear("f32[2, 600]", "f32[600, 600] @parameter"));
  Set("assume_folding", "false");
  ExpectUnchanged(Linear("f32[n, 8]", "f32[4, 8] @parameter"));
}

TEST_F(OrientTest, TakesNoWeightOfATrainingProgramForFrozen) {
  Set("passes", "differentiate,orient_products");
  Set("training", "true");
  EXPECT_THAT(Rewrite(Linear("f32[5, 8]", "f32[4, 8] grad @parameter")).value().ToText(),
              testing::Not(testing::HasSubstr("clone")));
}

TEST_F(OrientTest, TurnsAColumnIntoARow) {
  ExpectOps(Column("f32[3, 16, 64]"), {"reshape", "permute", "baddbmm", "_unsafe_view"});
}

TEST_F(OrientTest, KeepsAColumn) {
  ExpectUnchanged(Column("f32[3, 4, 64]"));
  ExpectUnchanged(Column("f32[3, 16, 64]", "f32[16, 1]"));
  ExpectUnchanged(Column("f32[3, 16, 64] grad"));
  Set("assume_fusion", "true");
  ExpectUnchanged(Column("f32[3, 16, 64]"));
}

}  // namespace
}  // namespace graphopt
