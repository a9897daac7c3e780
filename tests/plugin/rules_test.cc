// Passes that a plugin adds. They cross the C table here as they do from a library.
#include "graphopt/testing.h"

namespace graphopt::plugin {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

using Apply = std::function<Outcome(Rewriter&, const Call&)>;

Outcome CancelNegations(Rewriter& rewriter, const Call& outer) {
  const std::optional<Call> inner = outer["self"].producer("neg");
  if (!inner) return {};
  rewriter.Replace(outer, (*inner)["self"]);
  return Applied("cancelled");
}

constexpr std::string_view kNegations = R"(graph(x: f32[n, 4]) {
  a = neg(x)
  b = neg(a) @at("model.py", 7)
  y = exp(b)
  return y
})";

class PluginRuleTest : public PassTest {
 protected:
  PluginRuleTest() : PassTest("mine") {}

  void Add(const std::string& op, const Apply& rule, const std::function<void(Pass)>& adjust = {}) {
    ASSERT_EQ(context().Extend("acme",
                               [&](Registry& registry) {
                                 const Pass pass = registry.AddRules("mine", "", {{op, rule}});
                                 if (adjust) adjust(pass);
                               }),
              absl::OkStatus());
  }

  // Also expects that the program stays as it was.
  static std::string FaultOf(const std::string& op, const Apply& rule) {
    Context context;
    EXPECT_TRUE(
        context
            .Extend("acme",
                    [&](Registry& registry) { registry.AddRules("mine", "", {{op, rule}}); })
            .ok());
    Program program = *Program::Parse(kNegations, context);
    const std::string before = program.ToJson();
    const absl::Status status = RunPasses(program).status();
    EXPECT_TRUE(absl::IsAborted(status)) << status;
    EXPECT_THAT(std::string(status.message()), testing::StartsWith("plugin 'acme', pass mine"));
    EXPECT_EQ(program.ToJson(), before);
    return std::string(status.message());
  }
};

TEST_F(PluginRuleTest, AppliesWithProvenanceAndARemark) {
  Add("neg", CancelNegations);
  ExpectRewrite(kNegations, "graph(x: f32[n, 4]) { y = exp(x) return y }");
  EXPECT_THAT(remarks(), Contains(AllOf(Field(&Report::Remark::pass, "mine"),
                                        Field(&Report::Remark::code, "cancelled"),
                                        Field(&Report::Remark::node, "b"))));
}

TEST_F(PluginRuleTest, CopiesAReplacementThatWouldAliasTheInput) {
  Add("neg", CancelNegations);
  ExpectRewrite("graph(x: f32[4]) { a = neg(x) b = neg(a) return b }",
                "graph(x: f32[4]) { b = clone(x, "
                "memory_format=memory_format(\"contiguous_format\")) return b }");
}

TEST_F(PluginRuleTest, CopiesANewTensorThatAlreadyStandsForAnotherValue) {
  Add("neg", [](Rewriter& rewriter, const Call& first) -> Outcome {
    const Value negated = rewriter.Emit("mul", {first["self"], -1});
    rewriter.Replace(first, rewriter.Emit("detach", {negated}));
    rewriter.Replace(first["self"].users().back(), negated);
    return Applied("both");
  });
  ExpectRewrite(
      "graph(x: f32[4]) { a = neg(x)  b = neg(x)  w = relu_(b)  y = add(a, w)  return y }",
      R"(graph(x: f32[4]) { t = mul(x, -1)  a = detach(t)
                  b = clone(t, memory_format=memory_format("contiguous_format"))
                  w = relu_(b)  y = add(a, w)  return y })");
}

TEST_F(PluginRuleTest, DeclinesAcrossWritesUnknownOpsAndModes) {
  Add("neg", CancelNegations);
  ExpectMissed("operand-written",
               "graph(x: f32[4]) { a = neg(x) w = relu_(x) b = neg(a) return b }");
  ExpectMissed("result-written",
               "graph(x: f32[4]) { a = neg(x) w = relu_(a) b = neg(a) return b }");
  ExpectMissed("not-provable", "graph(x: f32[4]) { a = neg(x) @no_grad b = neg(a) return b }");
  AllowUnchecked();
  ExpectMissed("operand-written",
               "graph(x: f32[4]) { a = neg(x) w = lib.f() b = neg(a) return b }");
}

TEST_F(PluginRuleTest, MatchingACallIsRelyingOnIt) {
  Add("relu", [](Rewriter& rewriter, const Call& call) {
    if (!call["self"].producer("relu")) return Outcome();
    rewriter.Replace(call, call["self"]);
    return Applied("twice");
  });
  ExpectMissed("result-written",
               "graph(x: f32[4]) { a = relu(x) w = sub_(a, 1) b = relu(a) return b }");
}

TEST_F(PluginRuleTest, KeepsAViewThatIsWrittenThrough) {
  Add("permute", [](Rewriter& rewriter, const Call& call) {
    rewriter.Replace(
        call, rewriter.Emit(
                  "flip", {rewriter.Emit("flip", {rewriter.Emit("transpose", {call["self"], 0, 1}),
                                                  Value::List({0})}),
                           Value::List({0})}));
    return Applied("copied");
  });
  ExpectMissed("alias-observable",
               "graph(x: f32[4, 4]) { t = permute(x, [1, 0]) w = relu_(t) return x }");
}

TEST_F(PluginRuleTest, ComputesWithSymbolicSizesAndTakesKeywords) {
  Add("mean.dim", [](Rewriter& rewriter, const Call& mean) {
    const Value x = mean["self"];
    EXPECT_EQ(x.numel(), x.size(0) * 4);
    EXPECT_FALSE(x.size(0) == 4 || SurelyUnequal(x.size(0), 4));
    EXPECT_TRUE(SurelyUnequal(x.size(0) + 1, x.size(0)) && mean["keepdim"] == 0);
    EXPECT_EQ(Value(0.5) * 3, 1.5);
    EXPECT_EQ(Value::DType("float32"), x.dtype());
    EXPECT_EQ(FloorDiv(x.numel() + 8, 4) - 2, x.size(0));
    EXPECT_TRUE(SurelyLessEqual(x.size(0), x.numel()));
    EXPECT_EQ(x.strides(), (Values{4, 1}));
    EXPECT_EQ(FloorDiv(Value(-7), 2), -4);
    EXPECT_TRUE(mean.result().is_returned() && mean.is_pure() && !x.is_written());
    const Value sum = rewriter.Emit("sum", {x, mean["dim"]}, {{"dtype", Value::DType(x.dtype())}});
    rewriter.Replace(mean, rewriter.Emit("div", {sum, x.size(0)}));
    return Applied("split");
  });
  ExpectRewrite(
      "graph(x: f32[n, 4]) { y = mean(x, [0]) return y }",
      "graph(x: f32[n, 4]) { s = sum(x, [0], dtype=torch.float32) y = div(s, size(n)) return y }");
}

TEST_F(PluginRuleTest, RewritesAnUnknownOpByItsTarget) {
  Add("lib.double", [](Rewriter& rewriter, const Call& call) {
    rewriter.Replace(call, rewriter.Emit("mul", {call.arguments()[0], call["by"]}));
    return Applied("inlined");
  });
  AllowUnchecked();
  ExpectRewrite("graph(x: f32[4]) { y: f32[4] = lib.double(x, by=2) return y }",
                "graph(x: f32[4]) { y = mul(x, 2) return y }");
}

TEST_F(PluginRuleTest, AnAccessorThatDoesNotFitIsARemark) {
  Add("neg",
      [](Rewriter&, const Call& call) { return Applied(std::to_string(call["self"].number())); });
  ExpectMissed("not-provable", kNegations);
}

TEST_F(PluginRuleTest, ARuleMayGiveUp) {
  Add("neg", [](Rewriter&, const Call&) -> Outcome { GiveUp("it is too hard"); });
  ExpectUnchanged(kNegations);
  EXPECT_THAT(remarks(), Contains(Field(&Report::Remark::message, HasSubstr("it is too hard"))));
}

TEST_F(PluginRuleTest, PassesDevicesLayoutsAndMemoryFormats) {
  Add("empty_like", [](Rewriter& rewriter, const Call& call) {
    rewriter.Replace(call,
                     rewriter.Emit("zeros_like", {call["self"]},
                                   {{"device", Value::Device("cpu")},
                                    {"layout", Value::Layout("strided")},
                                    {"memory_format", Value::MemoryFormat("contiguous_format")}}));
    return Applied("zeroed");
  });
  EXPECT_THAT(Rewrite("graph(x: f32[4]) { y = empty_like(x) return y }").value().ToText(),
              AllOf(HasSubstr("zeros_like"), HasSubstr("cpu"), HasSubstr("strided"),
                    HasSubstr("contiguous_format")));
}

TEST_F(PluginRuleTest, AnOptInPassWaitsToBeAsked) {
  Add("neg", CancelNegations, [](Pass pass) { pass.OptIn(); });
  const auto runs = [&](const Options& options) {
    Program program = *Program::Parse(kNegations, context());
    const Report report = *RunPasses(program, options);
    return std::ranges::count(report.remarks, "mine", &Report::Remark::pass) > 0;
  };
  EXPECT_FALSE(runs({}));
  EXPECT_TRUE(runs({{"mine", "true"}}));
}

TEST_F(PluginRuleTest, APassMayStudyTheGraphFirst) {
  std::vector<std::string> seen;
  ASSERT_TRUE(context()
                  .Extend("acme",
                          [&](Registry& registry) {
                            registry.AddPass("mine", "", [&](Graph& graph) {
                              seen.clear();
                              for (const Call& call : graph.calls())
                                seen.push_back(call.target() + " " +
                                               std::to_string(call.result().users().size()));
                            });
                          })
                  .ok());
  ExpectUnchanged(kNegations);
  EXPECT_THAT(seen, ElementsAre("aten.neg.default 1", "aten.neg.default 1", "aten.exp.default 0"));
}

TEST_F(PluginRuleTest, OptionsAreTyped) {
  Values seen;
  Add(
      "exp",
      [&](Rewriter& rewriter, const Call&) {
        seen = {rewriter.option("axis").integer(), rewriter.option("rate").number(),
                rewriter.option("on").flag(), rewriter.option("how").text()};
        return Outcome();
      },
      [](Pass pass) {
        pass.Option("axis", 0, "")
            .Option("rate", 0.5, "")
            .Option("on", false, "")
            .Option("how", "a", "", {"a", "b"});
      });
  Set("mine.axis", "-1");
  Set("mine.how", "b");
  ExpectUnchanged(kNegations);
  EXPECT_EQ(seen, (Values{-1, 0.5, false, "b"}));
  Program program = *Program::Parse(kNegations, context());
  EXPECT_EQ(RunPasses(program, {{"mine.axis", "0.5"}}).status().message(),
            "option 'mine.axis': expected an integer, not '0.5'");
  EXPECT_TRUE(absl::IsInvalidArgument(RunPasses(program, {{"mine.how", "c"}}).status()));
}

TEST(PluginPlaceTest, PassesRunBesideTheirNeighbours) {
  std::vector<std::string> runs;
  Context context;
  ASSERT_EQ(context.Extend("acme",
                           [&](Registry& registry) {
                             const auto add = [&](const std::string& name) {
                               return registry.AddPass(name, "", [&runs, name](Graph& graph) {
                                 runs.push_back(name + ":" + graph.calls().back().target());
                               });
                             };
                             add("lowered").After("lower");
                             add("lowered_too").After("lower");
                             add("batched").After("batch_linear").OnlyIn("pre_grad");
                             add("early").Before("batch_detach").OnlyIn("pre_grad");
                             add("late").OnlyIn("post_grad");
                             add("lossy").Numerics("lossy").Before("early");
                           }),
            absl::OkStatus());
  const auto run = [&](const Options& options) {
    runs.clear();
    Program program =
        *Program::Parse("graph(x: f32[2, 4], w: f32[3, 4]) { y = linear(x, w) return y }", context);
    EXPECT_TRUE(RunPasses(program, options).ok());
    return runs;
  };
  EXPECT_THAT(run({}), ElementsAre("early:aten.linear.default", "batched:aten.linear.default",
                                   "lowered:aten.mm.default", "lowered_too:aten.mm.default",
                                   "late:aten.mm.default"));
  EXPECT_EQ(run({{"lossy", "true"}}).front(), "lossy:aten.linear.default");
  EXPECT_THAT(run({{"early", "false"}}), Not(Contains("early:aten.linear.default")));
  EXPECT_THAT(run({{"passes", "lower"}}), IsEmpty());
}

TEST_F(PluginRuleTest, AnExceptionNamesThePluginAndThePlace) {
  EXPECT_EQ(
      FaultOf("exp", [](Rewriter&, const Call&) -> Outcome { throw std::runtime_error("oops"); }),
      "plugin 'acme', pass mine at node 'y': it threw: oops");
  EXPECT_THAT(FaultOf("exp", [](Rewriter&, const Call&) -> Outcome { throw 7; }),
              HasSubstr("no std::exception"));
}

// x * 2 and a sum of it are both replaced.
Outcome FuseProductAndSum(Rewriter& rewriter, const Call& mul, const Call& add) {
  const Value product = rewriter.Emit("add", {mul["self"], mul["self"]});
  const Value sum = rewriter.Emit("sub", {product, rewriter.Emit("neg", {add["other"]})});
  rewriter.Replace(mul, product);
  rewriter.Replace(add, sum);
  return Applied("fused");
}

class SeveralResultsTest : public PluginRuleTest, public testing::WithParamInterface<bool> {
 protected:
  void SetUp() override {
    if (GetParam()) {
      Add("add", [](Rewriter& rewriter, const Call& add) {
        const std::optional<Call> mul = add["self"].producer("mul");
        return mul ? FuseProductAndSum(rewriter, *mul, add) : Outcome();
      });
      return;
    }
    Add("mul", [](Rewriter& rewriter, const Call& mul) {
      for (const Call& user : mul.result().users()) {
        if (user.Is("add")) return FuseProductAndSum(rewriter, mul, user);
      }
      return Outcome();
    });
  }
};

TEST_P(SeveralResultsTest, NewCallsGoBetweenTheirOperandsAndTheirUsers) {
  ExpectRewrite(R"(graph(x: f32[n, 4], z: f32[4]) {
    p = mul(x, 2)  w = exp(z)  early = sin(p)  s = add(p, w)  return early, s })",
                R"(graph(x: f32[n, 4], z: f32[4]) {
    w = exp(z)  p = add(x, x)  m = neg(w)  s = sub(p, m)  early = sin(p)  return early, s })");
}

TEST_P(SeveralResultsTest, DeclinesIfOneResultFeedsAnOperand) {
  ExpectMissed("results-apart", R"(graph(x: f32[n, 4]) {
    p = mul(x, 2)  w = exp(p)  s = add(p, w)  return s })");
}

TEST_P(SeveralResultsTest, DeclinesAcrossAWrite) {
  ExpectMissed("operand-written", R"(graph(x: f32[n, 4], z: f32[4]) {
    p = mul(x, 2)  early = sin(p)  w = zero_(z)  s = add(p, z)  return early, s })");
}

INSTANTIATE_TEST_SUITE_P(FromEitherEnd, SeveralResultsTest, testing::Bool());

TEST_F(PluginRuleTest, ARuleCannotBreakTheGraph) {
  const auto fault_of = [](const std::function<void(Rewriter&, const Call&)>& edit) {
    return FaultOf("neg", [&](Rewriter& rewriter, const Call& call) {
      edit(rewriter, call);
      return Applied("broken");
    });
  };
  EXPECT_THAT(
      fault_of([](Rewriter& r, const Call& c) { r.Replace(c, r.Emit("sum", {c["self"]})); }),
      HasSubstr("would break the graph: f32[n, 4] would become f32[]"));
  EXPECT_THAT(
      fault_of([](Rewriter& r, const Call& c) { r.Replace(c, r.Emit("abs", {c.result()})); }),
      HasSubstr("is used before its replacement is computed"));
  EXPECT_THAT(fault_of([](Rewriter& r, const Call& c) { r.Remove(c); }), HasSubstr("still used"));
  EXPECT_THAT(fault_of([](Rewriter& r, const Call& c) { r.Replace(c, 0); }),
              HasSubstr("only a tensor"));
  EXPECT_THAT(fault_of([](Rewriter& r, const Call& c) {
                r.Replace(c["self"], r.Emit("abs", {c["self"]}));
              }),
              HasSubstr("only a result of an existing call"));
}

TEST_F(PluginRuleTest, TyposComeWithASuggestion) {
  EXPECT_THAT(FaultOf("lnear", CancelNegations),
              HasSubstr("no op 'lnear'; did you mean 'linear'?"));
  EXPECT_THAT(
      FaultOf("exp", [](Rewriter&, const Call& call) { return Applied(call["slf"].text()); }),
      HasSubstr("exp has no parameter 'slf'; did you mean 'self'?"));
  EXPECT_THAT(FaultOf("exp", [](Rewriter&, const Call&) { return Applied("a b"); }),
              HasSubstr("the code 'a b'"));
}

}  // namespace
}  // namespace graphopt::plugin
