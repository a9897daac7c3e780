// A description becomes the records that the parsers make of a file, and meets the same checks.
#include "api/descriptions.h"
#include "formats/json_text.h"
#include "formats/record.h"
#include "formats/scanner.h"
#include "ir/limits.h"
#include "ops/binding.h"

namespace graphopt {
namespace {

using Kind = Argument::Kind;

const std::string& Text(const std::string& text) {
  CheckUtf8(text);
  return text;
}

std::string Meta(const std::string& json) {
  if (json.empty()) return {};
  return At([] { return "meta"; }, [&] { return Json(ParseJson(json), 0).Dump(); });
}

Effects ToEffects(const EffectsDescription& described, const NodeRecord& node) {
  Effects effects{.random = described.random, .ordered = described.ordered};
  using Names = std::vector<std::string_view>;
  node.FindOperands(Names(described.writes.begin(), described.writes.end()), effects.writes);
  node.FindOperands(Names(described.aliases.begin(), described.aliases.end()), effects.aliases);
  return effects;
}

class Recorder {
 public:
  explicit Recorder(Module& module) : module_(module), pool_(*module.pool) {}

  GraphRecord Record(const std::vector<NodeDescription>& nodes,
                     const std::vector<SubgraphDescription>& subgraphs, int depth = 0) {
    if (depth > kMaxNesting) Fail("subgraphs are nested over {} levels deep", kMaxNesting);
    GraphRecord graph;
    for (const SubgraphDescription& subgraph : subgraphs) {
      if (std::ranges::count(graph.subgraphs, subgraph.name, &GraphRecord::name) > 0)
        Fail("the subgraph '{}' is repeated", subgraph.name);
      graph.subgraphs.push_back(
          At([&] { return fmt::format("subgraph '{}'", subgraph.name); },
             [&] { return Record(subgraph.nodes, subgraph.subgraphs, depth + 1); }));
      graph.subgraphs.back().name = Text(subgraph.name);
    }
    for (const NodeDescription& node : nodes) {
      if (node.name.empty()) Fail("nodes[{}]: its name is empty", graph.nodes.size());
      At([&] { return fmt::format("node '{}'", node.name); },
         [&] { graph.nodes.push_back(Record(node)); });
    }
    return graph;
  }

 private:
  NodeRecord Record(const NodeDescription& node) {
    NodeRecord record{.label = {.name = pool_.Store(Text(node.name)),
                                .meta = pool_.Store(Meta(node.meta)),
                                .location = Locate(node.location)},
                      .mode = {.grad = node.grad},
                      .is_tuple = node.returns_tuple || node.types.size() > 1};
    if (!node.autocast.empty()) record.mode.autocast = ParseDType(node.autocast);
    Syntax syntax{.kind = NodeKind(ParseChoice("op", node.op, kNodeKindNames)),
                  .target = Text(node.target),
                  .args = ToArgs(node.args, record),
                  .alias_group = Text(node.alias_group),
                  .role = Role(ParseChoice("role", node.role, kRoleNames))};
    for (const auto& [keyword, argument] : node.kwargs) {
      if (std::ranges::count(syntax.kwargs, keyword, &Keywords::value_type::first) > 0)
        Fail("the keyword '{}' is repeated", keyword);
      syntax.kwargs.emplace_back(Text(keyword), ToArg(argument, record));
    }
    std::ranges::transform(node.members, std::back_inserter(syntax.members), Text);
    if (node.value) syntax.value = ToArgs(*node.value, record);
    if (node.effects) syntax.effects = ToEffects(*node.effects, record);
    for (const ValueType& type : node.types) record.types.push_back(State(type));
    record.syntax = pool_.Intern(std::move(syntax));
    return record;
  }

  LocationId Locate(const SourceLine& line) {
    const Location location{Text(line.file), line.line, Text(line.code), Text(line.module)};
    if (location == Location()) return {};
    const auto [entry, is_new] =
        locations_.emplace(location, LocationId{static_cast<uint32_t>(locations_.size())});
    if (is_new) module_.locations.push_back(location);
    return entry->second;
  }

  Size ToSize(const Argument& size) const {
    if (size.kind == Kind::kInt) return size.integer;
    if (size.kind == Kind::kSize || size.kind == Kind::kString)
      return ParseSize(size.text, module_.symbols);
    const std::optional<int64_t> whole =
        size.kind == Kind::kFloat ? AsWholeNumber(size.number) : std::nullopt;
    if (!whole) Fail("a size is an integer or an expression");
    return *whole;
  }

  Shape ToShape(const std::vector<Argument>& sizes) const {
    Shape shape;
    for (const Argument& size : sizes) shape.push_back(ToSize(size));
    return shape;
  }

  StatedType State(const ValueType& given) {
    Type type{.kind = Type::Kind(given.kind)};
    if (given.value.kind != Kind::kNone && type.kind > Type::Kind::kTensor) {
      if (type.kind != Type::Kind::kInt) Fail("only an int has a value");
      type.value = ToSize(given.value);
    }
    if (!type.is_tensor()) return {pool_.Intern(type)};
    type = Type::Tensor(ParseDType(given.dtype), ToShape(given.shape));
    if (!given.strides.empty()) type.strides = ToShape(given.strides);
    if (!given.device.empty()) type.device = Text(given.device);
    type.requires_grad = given.requires_grad.value_or(false);
    CheckTensorType(type);
    return {pool_.Intern(type), !given.strides.empty(), !given.device.empty(),
            given.requires_grad.has_value()};
  }

  Args ToArgs(const std::vector<Argument>& arguments, NodeRecord& node, int depth = 0) {
    if (depth > kMaxNesting) Fail("an argument is nested over {} levels deep", kMaxNesting);
    Args args;
    for (const Argument& argument : arguments) args.push_back(ToArg(argument, node, depth));
    return args;
  }

  Arg ToArg(const Argument& argument, NodeRecord& node, int depth = 0) {
    const auto& [kind, integer, number, text, items] = argument;
    // The public kinds are in the order of the internal ones.
    const auto past = [&](Kind first) {
      return static_cast<int>(argument.kind) - static_cast<int>(first);
    };
    if (kind == Kind::kNone) return {};
    if (kind == Kind::kEllipsis) return Named{Named::Kind::kEllipsis};
    if (kind == Kind::kBool) return integer != 0;
    if (kind == Kind::kFloat) return number;
    if (kind == Kind::kInt || kind == Kind::kSize) return ToSize(argument);
    if (kind == Kind::kString) return Text(text);
    if (kind == Kind::kNode) return node.Mention(text);
    if (kind == Kind::kDType) return ParseDType(text);
    if (kind < Kind::kList)
      return Named{Named::Kind(past(Kind::kDevice)), WithoutTorch(Text(text))};
    Compound compound{Compound::Kind(past(Kind::kList)), ToArgs(items, node, depth + 1)};
    CheckCompound(compound);
    return compound;
  }

  Module& module_;
  Pool& pool_;
  std::map<Location, LocationId> locations_;
};

}  // namespace

Module BuildModule(const ProgramDescription& description, const OpTable& ops) {
  Module module{
      .stage = Stage(ParseChoice("stage", description.stage, kStageNames)),
      .numerics = Numerics(ParseChoice("numerics class", description.numerics, kNumericsNames)),
      .meta = Meta(description.meta)};
  for (const auto& [name, min, max, example] : description.symbols)
    CheckSymbol(
        module.symbols[name] = {.name = Text(name), .min = min, .max = max, .example = example});
  Recorder recorder(module);
  ModuleRecord record{.graph = recorder.Record(description.nodes, description.subgraphs)};
  if (!description.backward.empty()) {
    record.backward = recorder.Record(description.backward, description.backward_subgraphs);
    record.saved = description.saved;
    for (const std::string& name : description.tangents)
      record.tangents.push_back(name.empty() ? std::nullopt : std::optional(name));
  }
  Link(record, ops, module);
  return module;
}

}  // namespace graphopt
