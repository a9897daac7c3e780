#include <absl/strings/str_replace.h>

#include "formats/json.h"
#include "formats/text.h"
#include "tests/testing/rewrite_test.h"

namespace graphopt {
namespace {

using testing::HasSubstr;

// A file with a placeholder `x`, then `nodes`, then an output of `y`.
std::string File(std::string_view nodes, std::string_view header = "") {
  return fmt::format(R"({{{} "nodes": [
    {{"name": "x", "op": "placeholder", "type": {{"dtype": "float32", "shape": ["n", 8]}}}},
    {}, {{"name": "out", "op": "output", "args": [[{{"node": "y"}}]]}}]}})",
                     header, nodes);
}

std::string CallOf(std::string_view name, std::string_view target, std::string_view args,
                   std::string_view more = "") {
  return fmt::format(R"({{"name": "{}", "op": "call_function", "target": "{}", "args": [{}]{}}})",
                     name, target, args, more);
}

std::string Relu(std::string_view name, std::string_view operand, std::string_view more = "") {
  return CallOf(name, "torch.relu", fmt::format(R"({{"node": "{}"}})", operand), more);
}

std::string TypeOf(const Module& module, std::string_view name) {
  return ToString(module.graph.type(ValueNamed(module.graph, name)));
}

constexpr std::string_view kEveryForm = R"(graphopt 1 pre_grad
numerics reassociating
meta "{\"owner\": [1, 2.50, null]}"
symbol n(min=2, max=64, example=8)
graph(
  x: f32[n, 8] on cuda:0 grad @target("x") @alias_group("a"),
  %"w 1": bf16[4, 8]{1, 4} @parameter,
  count: int(n),
  ratio: float,
) {
  table: i64[2] = attribute "table" [9007199254740993, -1]
  body: unknown = attribute "body"
  s: (f32[n, 4]{8, 1} on cuda:0 grad, f32[n, 4]{8, 1} on cuda:0 grad) = torch.split(x, 4, dim=1)
  größe: f32[n, 4]{8, 1} on cuda:0 grad = operator.getitem(s, 1) @meta("{\"k\": \"</script>\"}")
  r: f32[n, 4] on cuda:0 = .relu(größe) @no_grad @autocast(bf16) @at("m.py", 41, module="a.b", code="r = \"x\"")
  u: unknown = "my op"(None, True, -0.0, 2.0, 1e+30, inf, -inf, nan, "s", [x], (count), slice(None, count, 2), dict("k", ratio), ..., complex(1.0, 2.0), torch.int8, device("cpu"), layout("strided"), memory_format("channels_last"), size((n//3) + 2*n), "odd key"=table) @writes(x) @aliases(x) @random @ordered
  %"None": none = module "fc"(u, body) @pure
  out: return (r, None, %"None", %"w 1")
  subgraph "body"(
    p: f32[],
  ) {
    output: return p
  }
}
)";

TEST(FormatsTest, TextAndJsonKeepEveryForm) {
  const Module module = Parse(kEveryForm);
  EXPECT_EQ(PrintText(module), kEveryForm);
  const std::string json = WriteJson(module);
  EXPECT_EQ(PrintText(Parse(json)), kEveryForm);
  EXPECT_EQ(WriteJson(Parse(json)), json);
}

constexpr std::string_view kPair = R"(
  forward(x: f32[4], k: f32[4]) {
    y = exp(x)
    return y, k
  }
  backward(kept: f32[4], dy: f32[4]) {
    dx = mul(dy, kept)
    return dx, None
  }
  saved y -> kept
  tangents(dy, None))";

TEST(FormatsTest, KeepsTrainingPrograms) {
  const Module module = Parse(WriteJson(Parse(kPair)));
  EXPECT_EQ(module.saved_value(0), ValueNamed(module.graph, "y"));
  EXPECT_EQ(PrintText(Parse(PrintText(module))), PrintText(Parse(kPair)));
}

TEST(FormatsTest, RefusesPairsThatDoNotFit) {
  const auto with = [](const char* from, const char* to) {
    return ErrorOf(absl::StrReplaceAll(std::string(kPair), {{from, to}}));
  };
  EXPECT_THAT(with("kept: f32[4]", "kept: f64[4]"), HasSubstr("'kept' of the backward is f64[4]"));
  EXPECT_THAT(with("saved y -> kept", ""), HasSubstr("'kept' of the backward must be listed once"));
  EXPECT_THAT(with("saved y", "saved z"), HasSubstr("saved: no value is named 'z'"));
  EXPECT_THAT(with("(dy, None)", "(dy)"), HasSubstr("the forward has 2 results"));
  EXPECT_THAT(with("dx, None", "dx"), HasSubstr("the forward has 2 placeholders"));
}

TEST(JsonTest, InfersTypesAndFoldsGetItem) {
  const Module module = Parse(File(CallOf("s", "torch.split", R"({"node": "x"}, 3, 1)") + "," +
                                   CallOf("y", "_operator.getitem", R"({"node": "s"}, -1.0)")));
  EXPECT_EQ(TypeOf(module, "y"), "f32[n, 2]{8, 1}");
  EXPECT_EQ(module.CountCalls(), 1);
}

TEST(JsonTest, SpreadsATupleThatIsPassedWhole) {
  const Module module = Parse(File(CallOf("s", "torch.split", R"({"node": "x"}, 4, 1)") + "," +
                                   CallOf("y", "torch.stack", R"({"node": "s"})")));
  EXPECT_EQ(TypeOf(module, "y"), "f32[2, n, 4]");
  EXPECT_EQ(TypeOf(Parse(WriteJson(module)), "y"), "f32[2, n, 4]");
  EXPECT_EQ(TypeOf(Parse(PrintText(module)), "y"), "f32[2, n, 4]");
}

TEST(JsonTest, ReadsFilesAsPeopleSaveThem) {
  const std::string clean = File(Relu("y", "x"));
  const std::string messy =
      "\xEF\xBB\xBF" +
      absl::StrReplaceAll(clean, {{"\n", "\r\n"}, {"float32", "torch.float32"}, {"8]", "8.0]"}});
  EXPECT_EQ(WriteJson(Parse(messy)), WriteJson(Parse(clean)));
}

TEST(JsonTest, SymbolsMayFollowTheNodes) {
  std::string file = File(CallOf("y", "aten.slice.Tensor", R"({"node": "x"}, 0, 0, 3)"));
  file.insert(file.size() - 1, R"(, "symbols": {"n": {"min": 5}})");
  EXPECT_EQ(TypeOf(Parse(file), "y"), "f32[3, 8]");
}

TEST(JsonTest, BelievesRecordedStridesButNotAWrongShape) {
  const auto typed = [](const char* type) {
    return File(Relu("y", "x", fmt::format(R"(, "type": {})", type)));
  };
  EXPECT_EQ(
      TypeOf(Parse(typed(R"({"dtype": "float32", "shape": ["n", 8], "strides": [1, "n"]})")), "y"),
      "f32[n, 8]{1, n}");
  EXPECT_THAT(ErrorOf(typed(R"({"dtype": "float32", "shape": ["n", 9]})")),
              HasSubstr("node 'y': torch.relu: the file says f32[n, 9], but it gives f32[n, 8]"));
}

TEST(JsonTest, ModeSwitchesSetTheModeOfLaterNodes) {
  const Module module = Parse(R"(graph(x: f32[2] grad) {
    off = torch._C._set_grad_enabled(False)
    a = relu(x)
    on = torch._C._set_grad_enabled(True)
    b = relu(x)
    return a, b
  })");
  EXPECT_EQ(TypeOf(module, "a"), "f32[2]");
  EXPECT_EQ(TypeOf(module, "b"), "f32[2] grad");
}

TEST(JsonTest, ErrorsNameThePlaceAndTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"{\n\"nodes\": [}", "line 2, column 11"},
      {"", "A graph is UTF-8 JSON"},
      {"[]", "expected an object, not a list"},
      {"{}", "the key 'nodes' is missing"},
      {R"({"nodes": []})", "the graph has no output"},
      {R"({"nodes": 0})", "'nodes' must be a list"},
      {R"({"nodes": [{"future": 1}], "future": 1, "version": 2})", "the file has version 2"},
      {std::string(1000, '['), "nested over 200 levels"},
      {File(Relu("y", "z")), "node 'y': unknown name: there is no node 'z'"},
      {File(CallOf("y", "torch.relu", R"("x")")), R"(a node is written {"node": "x"})"},
      {File(Relu("y", "y")), "node 'y': it is part of a cycle: y -> y"},
      {File(Relu("y", "z") + "," + Relu("z", "y")), "node 'y': it is part of a cycle: y -> z -> y"},
      {File(Relu("y", "z") + "," + Relu("z", "x")),
       "node 'y': it uses 'z', which is defined later"},
      {File(Relu("x", "x")), "node 'x': duplicate name"},
      {File(Relu("y", "x", R"(, "kwarg": {})")),
       "node 'y': unknown key 'kwarg'; did you mean 'kwargs'?"},
      {File(Relu("y", "x", R"(, "args": [])")), "node 'y': the key 'args' is repeated"},
      {File(Relu("y", "x", R"(, "location": 3)")), "node 'y': there is no location 3"},
      {File(Relu("y", "x", R"(, "effects": {"writes": ["z"]})")), "'z', which is not an operand"},
      {File(R"({"op": "placeholder"})"), "nodes[1]: the key 'name' is missing"},
      {File(R"({"name": "y", "op": "placeholder"})"), "node 'y': it needs a type"},
      {File(R"({"name": "y", "op": "call"})"), "node 'y': unknown op 'call'"},
      {File(R"({"name": "y", "op": "placeholder", "type": {"dtype": "flaot32", "shape": []}})"),
       "did you mean 'float32'?"},
      {File(R"({"name": "y", "op": "placeholder", "type": {"dtype": "bool", "shape": [-1]}})"),
       "node 'y': 'type': the shape [-1] is negative"},
      {File(R"({"name": "y", "op": "placeholder", "type": {"dtype": "bool", "shape": ["n +"]}})"),
       "the size 'n +': expected a size"},
      {File(CallOf("y", "torch.cat", R"([{"node": "x"}], 2)")),
       "node 'y': torch.cat: axis 2 is out of range"},
      {File(CallOf("y", "torch.mm", R"({"node": "x"}, 1, 2)")), "accepted"},
      {File(CallOf("y", "aten.mm.default", R"({"node": "x"})")), "the argument 'mat2' is missing"},
      {File(CallOf("y", "f", "99999999999999999999")), "does not fit in 64 bits"},
      {File(CallOf("y", "f", R"({"size": "k"})")), "the size k cannot be computed"},
      {File(CallOf("s", "torch.unbind", R"({"node": "x"}, 1)") + "," +
            CallOf("y", "operator.getitem", R"({"node": "s"}, 8)")),
       "node 'y': index 8 is out of range: 's' has 8 results"},
      {File(Relu("y", "x"), R"("locations": [{}, {"line": null}],)"), "'locations': entry 1: "},
      {File(Relu("y", "x"), R"("symbols": {"n": {"max": "4"}},)"), "'n': 'max': expected an int"},
      {File(Relu("y", "x"), R"("stage": "mid_grad",)"), "unknown stage 'mid_grad'"},
      {File(Relu("y", "x"), R"("symbols": {"n": {"min": 4, "max": 2}},)"), "min <= example <= max"},
  };
  for (const auto& [text, message] : cases) EXPECT_THAT(ErrorOf(text), HasSubstr(message)) << text;
}

TEST(TextTest, ErrorsGiveTheLine) {
  EXPECT_THAT(ErrorOf("graph(x: f32[2]) {\n  y = relu(x\n  return y\n}"),
              HasSubstr("line 3, column 3: expected ')', not 'return'"));
  EXPECT_THAT(ErrorOf("graph(x: f32[2]) { return x"), HasSubstr("but the text ends"));
  EXPECT_THAT(ErrorOf("graph(x: f32[" + std::string(1000, '(')),
              HasSubstr("nested over 200 levels"));
  EXPECT_THAT(ErrorOf("graphopt 2 pre_grad"), HasSubstr("the file has version 2"));
}

}  // namespace
}  // namespace graphopt
