#include <algorithm>
#include <map>

#include "formats/call_parser.h"
#include "formats/json_text.h"
#include "formats/record.h"
#include "formats/text.h"

namespace graphopt {
namespace {

template <class Range>
std::optional<size_t> IndexOf(const Range& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  return found == names.end() ? std::nullopt : std::optional<size_t>(found - names.begin());
}

class Parser final : CallParser {
 public:
  Parser(std::string_view text, Module& module)
      : CallParser(text), module_(module), pool_(*module.pool) {}

  ModuleRecord Parse() {
    return At([&] { return in_.Where(); },
              [&] {
                ParseHeader();
                ModuleRecord record;
                if (in_.Take("forward")) {
                  record = ParsePair();
                } else {
                  in_.Expect("graph");
                  record.graph = ParseGraph();
                }
                if (in_.Take("history")) ParseHistory();
                if (!in_.AtEnd()) in_.Expected("the end");
                return record;
              });
  }

 private:
  void ParseHeader() {
    if (in_.Take("graphopt")) {
      CheckVersion(in_.Integer());
      module_.stage = Stage(ParseChoice("stage", in_.Identifier(), kStageNames));
    }
    if (in_.Take("numerics")) {
      module_.numerics = Numerics(ParseChoice("class", in_.Identifier(), kNumericsNames));
    }
    if (in_.Take("meta")) module_.meta = ParseMeta();
    for (Once symbols("symbol"); in_.Take("symbol");) {
      Symbol symbol{std::string(symbols(in_.Identifier()))};
      Once facts("fact");
      ParenthesizedList([&] {
        const size_t fact = ParseChoice("fact", facts(in_.Identifier()), {"min", "max", "example"});
        in_.Expect("=");
        if (fact == 0) symbol.min = in_.Integer();
        if (fact != 0) (fact == 1 ? symbol.max : symbol.example) = in_.Integer();
      });
      CheckSymbol(symbol);
      module_.symbols[symbol.name] = symbol;
    }
  }

  ModuleRecord ParsePair() {
    ModuleRecord record{ParseGraph()};
    in_.Expect("backward");
    record.backward = ParseGraph();
    while (in_.Take("saved")) {
      const std::string_view from = ParseName();
      in_.Expect("->");
      record.saved.emplace_back(from, ParseName());
    }
    in_.Expect("tangents");
    ParenthesizedList([&] {
      record.tangents.emplace_back();
      if (!in_.Take("None")) record.tangents.back() = ParseName();
    });
    return record;
  }

  void ParseHistory() {
    in_.Expect("{");
    while (!in_.Take("}")) {
      const uint32_t number = module_.origins.size();
      if (in_.Integer() != number) Fail("expected the entry {}", number);
      in_.Expect(":");
      Origin origin;
      std::vector<OriginId> consumed;
      for (Once fields("annotation"); in_.Take("@");)
        ParseOriginField(fields(in_.Identifier()), origin, consumed);
      AddOrigin(origin, consumed, module_.origins);
    }
  }

  void ParseOriginField(std::string_view word, Origin& origin, std::vector<OriginId>& consumed) {
    ParseChoice("annotation", word, {"node", "at", "made_by", "from", "slices", "removed_by"});
    if (word == "at") {
      origin.location = ParseLocation();
      return;
    }
    ParenthesizedList([&] {
      if (word == "node") origin.node = pool_.Store(in_.String());
      if (word == "from") consumed.push_back({AsIndex(in_.Integer())});
      if (word == "slices") origin.slices = AsIndex(in_.Integer());
      if (word == "made_by") origin.made_by = pool_.Intern(Cause::Parse(in_.String()));
      if (word == "removed_by") origin.removed_by = pool_.Intern(Cause::Parse(in_.String()));
    });
  }

  GraphRecord ParseGraph() {
    const Scanner::Nested nested(in_);
    GraphRecord graph;
    ParenthesizedList([&] {
      NodeRecord node{.label = {ParseName()}};
      in_.Expect(":");
      node.types = {ParseType()};
      Finish(node, {.kind = NodeKind::kPlaceholder}, graph);
    });
    in_.Expect("{");
    for (Once subgraphs("subgraph"); !in_.Take("}");) {
      if (in_.Take("subgraph")) {
        std::string name(subgraphs(in_.String()));
        graph.subgraphs.emplace_back(ParseGraph()).name = std::move(name);
      } else {
        ParseStatement(graph);
      }
    }
    return graph;
  }

  void ParseStatement(GraphRecord& graph) {
    NodeRecord node;
    node_ = &node;
    if (in_.Take("return")) {  // Without a name, it lists the results.
      node.label.name = "output";
      Args results = {ParseArg()};
      while (in_.Take(",")) results.push_back(ParseArg());
      return Finish(node, {.kind = NodeKind::kOutput, .args = {Arg::List(results)}}, graph);
    }
    std::vector<std::string_view> names = {ParseName()};
    node.label.name = names.front();
    const bool unpacks = in_.Peek() == ',';
    while (in_.Take(",") && in_.Peek() != '=') names.push_back(ParseName());
    if (!unpacks && in_.Take(":")) {
      if (in_.Take("return")) {
        return Finish(node, {.kind = NodeKind::kOutput, .args = {ParseArg()}}, graph);
      }
      node.is_tuple = in_.Peek() == '(';
      const auto add_type = [&] { node.types.push_back(ParseType()); };
      node.is_tuple ? ParenthesizedList(add_type) : add_type();
    }
    in_.Expect("=");
    if (unpacks) node.label.name = pool_.Store(fmt::format("{}_and_rest", names.front()));
    Finish(node, ParseDefinition(), graph);
    for (size_t i = 0; unpacks && i < names.size(); ++i) {
      graph.nodes.push_back(
          {.label = {names[i]},
           .syntax = pool_.Intern(Syntax{.target = std::string(kGetItem), .args = {Ref{0}, i}}),
           .operands = {node.label.name}});
    }
  }

  Syntax ParseDefinition() {
    Syntax syntax;
    if (in_.Take("attribute")) {
      syntax = {.kind = NodeKind::kGetAttr, .target = in_.String()};
      if (in_.Take("[")) syntax.value = ParseItems("]");
      return syntax;
    }
    if (in_.Take("module")) {
      syntax = {.kind = NodeKind::kCallModule, .target = in_.String()};
    } else {
      syntax = ParseTarget();
    }
    ParseArguments(syntax);
    return syntax;
  }

  void Finish(NodeRecord& node, Syntax syntax, GraphRecord& graph) {
    for (Once annotations("annotation"); in_.Take("@");) {
      const std::string_view word = in_.Identifier();
      const bool adds_up = word == "writes" || word == "aliases" || word == "members";
      ParseAnnotation(adds_up ? word : annotations(word), node, syntax);
    }
    node.syntax = pool_.Intern(std::move(syntax));
    graph.nodes.push_back(node);
  }

  void ParseAnnotation(std::string_view word, NodeRecord& node, Syntax& syntax) {
    const auto effects = [&]() -> Effects& {
      return syntax.effects ? *syntax.effects : syntax.effects.emplace();
    };
    if (const std::optional<size_t> role = IndexOf(kRoleNames, word)) {
      syntax.role = Role(*role);
    } else if (word == "no_grad") {
      node.mode.grad = false;
    } else if (word == "pure" || word == "random" || word == "ordered") {
      effects().random |= word == "random";
      effects().ordered |= word == "ordered";
    } else if (word == "writes" || word == "aliases") {
      std::vector<std::string_view> names;
      ParenthesizedList([&] { names.push_back(ParseName()); });
      node.FindOperands(names, word == "writes" ? effects().writes : effects().aliases);
    } else if (word == "autocast") {
      Parenthesized([&] { node.mode.autocast = ParseDType(ParseTypeName()); });
    } else if (word == "target" || word == "alias_group") {
      Parenthesized(
          [&] { (word == "target" ? syntax.target : syntax.alias_group) = in_.String(); });
    } else if (word == "members") {
      ParenthesizedList([&] { syntax.members.push_back(in_.String()); });
    } else if (word == "meta") {
      Parenthesized([&] { node.label.meta = pool_.Store(ParseMeta()); });
    } else if (word == "origin") {
      Parenthesized([&] { node.label.origin = {AsIndex(in_.Integer())}; });
    } else if (word == "at") {
      node.label.location = ParseLocation();
    } else {
      Fail("unknown annotation '@{}'", word);
    }
  }

  LocationId ParseLocation() {
    in_.Expect("(");
    Location location{.file = in_.String()};
    in_.Expect(",");
    location.line = in_.Integer();
    for (Once fields("field"); in_.Take(",");) {
      const bool is_code = ParseChoice("field", fields(in_.Identifier()), {"module", "code"}) == 1;
      in_.Expect("=");
      (is_code ? location.code : location.module) = in_.String();
    }
    in_.Expect(")");
    const LocationId next{static_cast<uint32_t>(module_.locations.size())};
    const auto [entry, is_new] = location_ids_.emplace(location, next);
    if (is_new) module_.locations.push_back(location);
    return entry->second;
  }

  std::string ParseMeta() {
    const JsonTape tape = ParseJson(in_.String());
    return Json(tape, 0).Dump();
  }

  std::string_view ParseTypeName() {
    if (in_.Take("torch")) in_.Expect(".");
    return in_.Identifier();
  }

  // A type in text is complete: what it does not mention is the default, not inferred.
  StatedType ParseType() {
    const std::string_view word = ParseTypeName();
    Type type;
    if (in_.Take("[")) {
      type = Type::Tensor(ParseDType(word), ParseSizes("]"));
      if (in_.Take("{")) type.strides = ParseSizes("}");
      if (in_.Take("on")) {
        type.device = in_.Identifier();
        if (in_.Take(":")) type.device += fmt::format(":{}", in_.Integer());
      }
      type.requires_grad = in_.Take("grad");
      CheckTensorType(type);
    } else {
      type.kind = Type::Kind(
          ParseChoice("type", word, {"unknown", "none", "dtype[shape]", "int", "float", "bool"}));
      if (type.kind == Type::Kind::kInt && in_.Take("(")) type.value = ParseSizeThen(")");
    }
    return {pool_.Intern(type), true, true, true};
  }

  Shape ParseSizes(std::string_view close) {
    Shape sizes;
    in_.ListUntil(close, [&] { sizes.push_back(ScanSize(in_, module_.symbols)); });
    return sizes;
  }

  Size ParseSizeThen(std::string_view close) {
    Size size = ScanSize(in_, module_.symbols);
    in_.Expect(close);
    return size;
  }

  Arg ParseArg() override {
    if (in_.Take("[")) return Compound{Compound::Kind::kList, ParseItems("]")};
    if (in_.Take("(")) return Compound{Compound::Kind::kTuple, ParseItems(")")};
    if (in_.Peek() == '%') return node_->Mention(ParseName());
    if (std::optional<Arg> literal = TakeLiteral()) return *std::move(literal);
    const std::string_view word = in_.Identifier();
    if (word == "torch" && in_.Take(".")) return ParseDType(in_.Identifier());
    return in_.Take("(") ? ParseConstructed(word) : node_->Mention(pool_.Store(word));
  }

  Arg ParseConstructed(std::string_view word) {
    if (word == "size") return ParseSizeThen(")");
    if (std::optional<Arg> named = ParseNamed(word)) return *std::move(named);
    Compound compound{Compound::Kind(ParseChoice("constructor", word, kCompoundKindNames)),
                      ParseItems(")")};
    const size_t count = compound.items.size();
    bool is_valid = (word != "slice" || count == 3) && (word != "complex" || count == 2);
    Once keys("key");
    for (size_t i = 0; word == "dict" && i < count; i += 2) {
      is_valid &= i + 1 < count && compound.items[i].is<std::string>();
      if (is_valid) keys(compound.items[i].get<std::string>());
    }
    if (!is_valid) Fail("the {} has the wrong parts", word);
    return compound;
  }

  std::string_view ParseName() {
    const std::string_view name =
        in_.Take("%") ? pool_.Store(in_.String()) : pool_.Store(in_.Identifier());
    if (name.empty()) Fail("a name is empty");
    return name;
  }

  template <class Item>
  void Parenthesized(const Item& item) {
    in_.Expect("(");
    item();
    in_.Expect(")");
  }

  Module& module_;
  Pool& pool_;
  NodeRecord* node_ = nullptr;  // Of the statement at hand.
  std::map<Location, LocationId> location_ids_;
};

}  // namespace

bool IsTextForm(std::string_view text) {
  constexpr auto kOpenings = std::to_array<std::string_view>(
      {"graphopt", "numerics", "meta", "symbol", "graph", "forward"});
  return IndexOf(kOpenings, Scanner(WithoutByteOrderMark(text)).PeekIdentifier()).has_value();
}

Module ParseText(std::string_view text, const OpTable& ops) {
  Module module;
  Link(Parser(WithoutByteOrderMark(text), module).Parse(), ops, module);
  return module;
}

}  // namespace graphopt
