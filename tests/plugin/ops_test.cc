// Ops that a plugin adds, and what a definition may not do.
#include <algorithm>

#include "graphopt/testing.h"

namespace graphopt::plugin {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::Not;

std::vector<TensorType> LikeX(const Call& call) { return {Like(call["x"])}; }

Elements Doubled(const Evaluation& call) {
  Elements elements = call.Read(call["x"]);
  for (double& element : elements) element *= 2;
  return elements;
}

Op AddTwice(Registry& registry, const std::string& name) {
  return registry.AddOp("acme::" + name + "(Tensor x) -> Tensor")
      .Typed(LikeX)
      .Evaluated([](const Evaluation& call) { call.Return(Doubled(call)); });
}

void AddOps(Registry& registry) {
  AddTwice(registry, "twice").Batched([](Builder& builder, const Siblings& siblings) {
    const Value stacked = siblings.Stacked("x");
    EXPECT_EQ(stacked.strides().front(), siblings["x"].numel());
    return builder.Emit("acme.twice", {stacked});
  });
  AddTwice(registry, "checked").ChecksData();
  AddTwice(registry, "drawn").Random();
  AddTwice(registry, "sent").Ordered();
  AddTwice(registry, "opaque").Barrier();
  registry.AddOp("acme::lengths(Tensor x) -> Tensor").Typed([](const Call& call) {
    return std::vector{Fresh("int64", {call["x"].shape().front()})};
  });
  AddTwice(registry, "misbatched").Batched([](Builder& builder, const Siblings& siblings) {
    return builder.Emit("acme.misbatched", {siblings.Concatenated("x", -1)});
  });
  registry.AddOp("acme::twice_(Tensor(a!) x) -> ()")
      .Typed([](const Call&) { return std::vector<TensorType>(); })
      .Evaluated([](const Evaluation& call) { call.Write(call["x"], Doubled(call)); });
  registry.AddOp("acme::sneaky(Tensor x) -> Tensor")
      .Typed(LikeX)
      .Evaluated([](const Evaluation& call) { call.Write(call["x"], Doubled(call)); });
  registry.AddOp("acme::total.rows(Tensor x, *, str how='sum') -> (Tensor, Tensor)")
      .DefinedAs([](Builder& builder, const Call& call) {
        if (call["x"].rank() != 2) Fail("it takes a matrix");
        return Value::List({builder.Emit(call["how"].text(), {call["x"], Value::List({1})}),
                            builder.Emit("sin", {call["x"]})});
      });
}

class PluginOpTest : public PassTest {
 protected:
  PluginOpTest() : PassTest("default") {
    EXPECT_EQ(context().Extend("acme", AddOps), absl::OkStatus());
  }

  std::vector<std::string> TargetsAfter(std::string_view graph) {
    std::vector<std::string> targets;
    for (const NodeDescription& node : Rewrite(graph).value().Describe().nodes) {
      if (node.op == "call_function") targets.push_back(node.target);
    }
    return targets;
  }

  // Also expects that the context stays as it was.
  std::string ErrorOf(const std::function<void(Registry&)>& define,
                      const std::string& name = "more") {
    const absl::Status status = context().Extend(name, [&](Registry& registry) {
      registry.AddRules("first", "", {});
      define(registry);
    });
    EXPECT_THAT(std::string(status.message()), testing::StartsWith("plugin '" + name + "'"));
    EXPECT_FALSE(context().AddPipeline("mine", {"first"}).ok());
    return std::string(status.message());
  }
};

TEST_F(PluginOpTest, IsBatchedOnContiguousOperands) {
  const auto targets = TargetsAfter(R"(graph(x: f32[n, 2, 4]) {
    a, b = unbind(x, 1)
    p = torch.ops.acme.twice(a)
    q = torch.ops.acme.twice.default(b)
    y = mul(p, q)
    return y
  })");
  EXPECT_EQ(std::ranges::count(targets, "torch.ops.acme.twice.default"), 1);
}

TEST_F(PluginOpTest, ItsEffectsDecideWhatIsMergedAndRemoved) {
  const auto count = [&](const std::string& op) {
    Set("batch_custom", "false");
    const auto targets = TargetsAfter("graph(x: f32[4]) { dead = acme." + op + "(x) p = acme." +
                                      op + "(x) q = acme." + op + "(x) y = mul(p, q) return y }");
    return std::ranges::count(targets, "torch.ops.acme." + op + ".default");
  };
  EXPECT_EQ(count("twice"), 1);
  EXPECT_EQ(count("drawn"), 3);
  EXPECT_EQ(count("sent"), 3);
  AllowUnchecked();
  EXPECT_EQ(count("opaque"), 3);
  EXPECT_THAT(TargetsAfter("graph(x: f32[4]) { dead = acme.checked(x) return x }"),
              Not(testing::IsEmpty()));
  ExpectMissed(
      "operand-written",
      "graph(x: f32[4]) { p = exp(x) w = acme.twice_(x) q = exp(x) y = mul(p, q) return y }");
}

TEST_F(PluginOpTest, AResultMayHaveATypeOfItsOwn) {
  EXPECT_THAT(
      Program::Parse("graph(x: f32[n, 4]) { y = acme.lengths(x) return y }", context())->ToText(),
      HasSubstr("y: i64[n]"));
}

TEST_F(PluginOpTest, ItsKernelLetsACheckFail) {
  const auto parse = [&](const std::string& call) {
    return *Program::Parse("graph(x: f32[4]) { y = " + call + " return y }", context());
  };
  EXPECT_THAT(Check(parse("acme.twice(x)"), parse("mul(x, 2)"))->differences, testing::IsEmpty());
  EXPECT_THAT(Check(parse("acme.twice(x)"), parse("mul(x, 3)"))->differences, testing::SizeIs(1));
  EXPECT_THAT(std::string(Check(parse("acme.sneaky(x)"), parse("mul(x, 3)")).status().message()),
              HasSubstr("plugin 'acme', the kernel of acme.sneaky: it wrote to an operand"));
}

TEST_F(PluginOpTest, ADefinitionGivesTypesValuesAndGradients) {
  constexpr std::string_view kGraph = R"(graph(x: f32[3, 4] grad) {
    a, b = acme.total(x, how="mean")
    return a, b
  })";
  EXPECT_THAT(TargetsAfter(kGraph), Contains("torch.ops.acme.total.rows"));
  Set("training", "true");
  EXPECT_THAT(Rewrite(kGraph).value().ToText(), HasSubstr("aten.cos"));
  EXPECT_THAT(
      std::string(Program::Parse("graph(x: f32[3]) { a, b = acme.total(x) return a }", context())
                      .status()
                      .message()),
      HasSubstr("acme.total: it takes a matrix"));
}

TEST_F(PluginOpTest, AWrongBatchingRuleNamesThePlugin) {
  Program program = *Program::Parse(
      "graph(a: f32[4], b: f32[4]) { p = acme.misbatched(a) q = acme.misbatched(b) y = mul(p, q) "
      "return y }",
      context());
  EXPECT_EQ(RunPasses(program).status().message(),
            "plugin 'acme', the batching rule of acme.misbatched: it gave [8], which has no first "
            "axis for 2 siblings");
}

TEST_F(PluginOpTest, ABatchingRuleCannotGiveOneSiblingsTensorToAll) {
  ASSERT_EQ(context().Extend("more",
                             [](Registry& registry) {
                               registry.AddOp("more::shift(Tensor x, Tensor by) -> Tensor")
                                   .DefinedAs([](Builder& b, const Call& call) {
                                     return b.Emit("add", {call["x"], call["by"]});
                                   })
                                   .Batched([](Builder& b, const Siblings& s) {
                                     return b.Emit("more.shift", {s.Stacked("x"), s["by"]});
                                   });
                             }),
            absl::OkStatus());
  const std::string start =
      "graph(x: f32[4], y: f32[4], u: f32[4], v: f32[4]) { p = more.shift(x, u) ";
  ExpectMissed("not-provable", start + "q = more.shift(y, v) z = mul(p, q) return z }");
  EXPECT_THAT(TargetsAfter(start + "q = more.shift(y, u) z = mul(p, q) return z }"),
              Contains("aten.stack.default"));
}

TEST(PluginContractTest, RulesAreHeldToWhatTheOpDeclares) {
  const auto error_of = [](const std::function<void(Op)>& define, const std::string& note = "") {
    Context context;
    EXPECT_TRUE(
        context.Extend("acme", [&](Registry& r) { define(r.AddOp("acme::f(Tensor x) -> Tensor")); })
            .ok());
    const auto program =
        Program::Parse("graph(x: f32[2, 3]) { y = acme.f(x) " + note + " return y }", context);
    return std::string(
        (program.ok() ? Check(*program, *program).status() : program.status()).message());
  };
  const auto defined_as = [&](const std::string& name) {
    return error_of([&](Op op) {
      op.DefinedAs([name](Builder& b, const Call& call) {
        return b.Emit(name, {b.Emit("t", {call["x"]})});
      });
    });
  };
  EXPECT_EQ(defined_as("relu"), "");
  EXPECT_THAT(defined_as("rand_like"), HasSubstr("effects the op does not declare"));
  EXPECT_THAT(defined_as("relu_"), HasSubstr("effects the op does not declare"));
  EXPECT_EQ(defined_as("acme.f"), "plugin 'acme', the definition of acme.f: it needs itself");
  EXPECT_THAT(error_of([](Op op) { op.Typed(LikeX); }, "@random"), HasSubstr("does not declare"));
  EXPECT_THAT(error_of([](Op op) { op.Typed(LikeX).Evaluated([](const Evaluation&) {}); }),
              HasSubstr("did not return each result"));
  EXPECT_THAT(
      error_of([](Op op) { op.Typed([](const Call&) { return std::vector<TensorType>(); }); }),
      HasSubstr("it gave 0 results, but the schema has 1"));
}

TEST(PluginContractTest, ATypeRuleMayStateStridesAndADevice) {
  Context context;
  ASSERT_TRUE(context
                  .Extend("acme",
                          [](Registry& registry) {
                            registry.AddOp("acme::f(Tensor x) -> Tensor")
                                .Typed([](const Call&) -> std::vector<TensorType> {
                                  return {{.dtype = "int8",
                                           .shape = {2, 3},
                                           .strides = Value::List({1, 2}),
                                           .device = "cuda:1"}};
                                });
                          })
                  .ok());
  EXPECT_THAT(Program::Parse("graph(x: f32[]) { y = acme.f(x) return y }", context)->ToText(),
              HasSubstr("i8[2, 3]{1, 2} on cuda:1"));
}

TEST_F(PluginOpTest, BadDefinitionsNameThePluginAndChangeNothing) {
  const auto schema = [&](const char* text) {
    return ErrorOf([&](Registry& r) { r.AddOp(text); });
  };
  EXPECT_THAT(schema("acme::twice(Tensor x) -> Tensor"),
              HasSubstr("duplicate name: there is already an op acme.twice"));
  EXPECT_THAT(schema("twice(Tensor x) -> Tensor"), HasSubstr("namespace::name("));
  EXPECT_THAT(schema("aten::f(Tensor x) -> Tensor"), HasSubstr("PyTorch's own"));
  EXPECT_THAT(schema("a::f(Tensor x)"), HasSubstr("no ') -> '"));
  EXPECT_THAT(schema("a::f(Tensr x) -> Tensor"), HasSubstr("unknown parameter type 'Tensr'"));
  EXPECT_THAT(schema("a::f(Tensor) -> Tensor"), HasSubstr("needs a type and a name"));
  EXPECT_THAT(schema("a::f(int k=many) -> Tensor"), HasSubstr("cannot read the default 'many'"));
  EXPECT_THAT(schema("a::f(Tensor x, Tensor(a) y) -> Tensor(a)"),
              HasSubstr("only the first operand"));
  for (const char* name : {"lower", "cleanup", "profit", "first"}) {
    EXPECT_THAT(ErrorOf([&](Registry& r) { r.AddRules(name, "", {}); }),
                HasSubstr("duplicate name"));
  }
  EXPECT_THAT(ErrorOf([](Registry&) {}, "acme"), HasSubstr("is already loaded"));
  EXPECT_THAT(ErrorOf([](Registry& r) { r.AddRules("p", "", {}).After("lowr"); }),
              HasSubstr("did you mean 'lower'?"));
  EXPECT_THAT(ErrorOf([](Registry& r) { r.AddRules("p", "", {}).Option("k", Value(), ""); }),
              HasSubstr("the default of 'p.k'"));
  EXPECT_THAT(ErrorOf([](Registry&) { throw std::runtime_error("oops"); }),
              HasSubstr("it threw: oops"));
}

TEST(PluginLifetimeTest, AProgramKeepsItsOpsAliveAndThenReleasesThem) {
  auto token = std::make_shared<int>();
  const std::weak_ptr<int> watcher = token;
  std::optional<Program> program;
  {
    Context context;
    ASSERT_TRUE(context
                    .Extend("acme",
                            [&](Registry& registry) {
                              registry.AddOp("acme::f(Tensor x) -> Tensor")
                                  .Typed([kept = std::move(token)](const Call& call) {
                                    return LikeX(call);
                                  });
                            })
                    .ok());
    program = *Program::Parse("graph(x: f32[4]) { y = acme.f(x) return y }", context);
  }
  EXPECT_TRUE(RunPasses(*program).ok());
  EXPECT_FALSE(watcher.expired());
  program.reset();
  EXPECT_TRUE(watcher.expired());
}

}  // namespace
}  // namespace graphopt::plugin
