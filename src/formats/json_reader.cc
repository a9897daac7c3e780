#include <limits>

#include "formats/json.h"
#include "formats/json_text.h"
#include "formats/record.h"
#include "formats/scanner.h"

namespace graphopt {
namespace {

using Kind = Json::Kind;

// Reads the field if it is there, and names it in any failure.
template <class Read>
void IfPresent(const std::optional<Json>& field, const char* key, const Read& read) {
  if (field) At([key] { return fmt::format("'{}'", key); }, [&] { read(*field); });
}

Json Required(const std::optional<Json>& field, std::string_view key) {
  if (!field) Fail("the key '{}' is missing", key);
  return *field;
}

class NodeReader {
 public:
  explicit NodeReader(Module& module) : module_(module), pool_(*module.pool) {}

  bool met_symbols() const { return met_symbols_; }

  NodeRecord Read(Json json) {
    const auto [name, op, target, args, kwargs, type, location, mode, effects, alias_group, role,
                members, value, origin, meta] =
        json.Fields({"name", "op", "target", "args", "kwargs", "type", "location", "mode",
                     "effects", "alias_group", "role", "members", "value", "origin", "meta"});
    NodeRecord node;
    Syntax syntax;
    Required(name, "name");
    IfPresent(name, "name", [&](Json field) { node.label.name = pool_.Store(field.string()); });
    if (node.label.name.empty()) Fail("its name is empty");
    syntax.kind = NodeKind(ParseChoice("op", Required(op, "op").string(), kNodeKindNames));
    IfPresent(target, "target", [&](Json field) { syntax.target = field.string(); });
    IfPresent(args, "args", [&](Json field) { syntax.args = ReadArgs(field, node); });
    IfPresent(kwargs, "kwargs", [&](Json field) {
      for (const auto& [keyword, arg] : field.members()) {
        syntax.kwargs.emplace_back(keyword, ReadArg(arg, node));
      }
    });
    IfPresent(type, "type", [&](Json field) {
      node.is_tuple = field.kind() == Kind::kArray;
      if (!node.is_tuple) return node.types.push_back(ReadType(field));
      for (const Json item : field.items()) node.types.push_back(ReadType(item));
    });
    IfPresent(location, "location", [&](Json field) {
      const int64_t index = field.integer();
      if (index < 0 || index >= LocationId::kNone) Fail("there is no location {}", index);
      node.label.location.index = static_cast<uint32_t>(index);
    });
    IfPresent(mode, "mode", [&](Json field) { node.mode = ReadMode(field); });
    IfPresent(effects, "effects", [&](Json field) { syntax.effects = ReadEffects(field, node); });
    IfPresent(alias_group, "alias_group", [&](Json field) {
      syntax.alias_group =
          field.kind() == Kind::kInteger ? field.Dump() : std::string(field.string());
    });
    IfPresent(role, "role", [&](Json field) {
      syntax.role = Role(ParseChoice("role", field.string(), kRoleNames));
    });
    IfPresent(members, "members", [&](Json field) {
      for (const Json member : field.items()) syntax.members.emplace_back(member.string());
    });
    IfPresent(value, "value", [&](Json field) { syntax.value = ReadArgs(field, node); });
    IfPresent(origin, "origin",
              [&](Json field) { node.label.origin = {AsIndex(field.integer())}; });
    if (meta) node.label.meta = pool_.Store(meta->Dump());
    node.syntax = pool_.Intern(std::move(syntax));
    return node;
  }

 private:
  Size ReadSize(Json json) {
    if (json.kind() != Kind::kString) return json.integer();
    met_symbols_ = true;
    return ParseSize(json.string(), module_.symbols);
  }

  Shape ReadSizes(Json json) {
    Shape sizes;
    for (const Json item : json.items()) sizes.push_back(ReadSize(item));
    return sizes;
  }

  StatedType ReadType(Json json) {
    if (json.kind() == Kind::kString) {
      const bool is_none = ParseChoice("type", json.string(), {"unknown", "none"}) == 1;
      return {pool_.Intern(Type{.kind = is_none ? Type::Kind::kNone : Type::Kind::kUnknown})};
    }
    if (json.Find("scalar")) {
      const auto [scalar, value] = json.Fields({"scalar", "value"});
      constexpr std::array kKinds = {Type::Kind::kInt, Type::Kind::kFloat, Type::Kind::kBool};
      Type type{.kind = kKinds[ParseChoice("scalar", scalar->string(), {"int", "float", "bool"})]};
      if (value && type.kind != Type::Kind::kInt) Fail("only an int has a value");
      if (value) type.value = ReadSize(*value);
      return {pool_.Intern(type)};
    }
    const auto [dtype, shape, strides, device, requires_grad] =
        json.Fields({"dtype", "shape", "strides", "device", "requires_grad"});
    Type type = Type::Tensor(ParseDType(Required(dtype, "dtype").string()),
                             ReadSizes(Required(shape, "shape")));
    if (strides) type.strides = ReadSizes(*strides);
    if (device) type.device = device->string();
    if (requires_grad) type.requires_grad = requires_grad->flag();
    CheckTensorType(type);
    return {pool_.Intern(type), strides.has_value(), device.has_value(), requires_grad.has_value()};
  }

  static Mode ReadMode(Json json) {
    const auto [grad, autocast] = json.Fields({"grad", "autocast"});
    Mode mode;
    if (grad) mode.grad = grad->flag();
    if (autocast && autocast->kind() != Kind::kNull) mode.autocast = ParseDType(autocast->string());
    return mode;
  }

  static Effects ReadEffects(Json json, const NodeRecord& node) {
    const auto [writes, aliases, random, ordered] =
        json.Fields({"writes", "aliases", "random", "ordered"});
    Effects effects{.random = random && random->flag(), .ordered = ordered && ordered->flag()};
    for (const auto& [field, places] :
         {std::pair(writes, &effects.writes), std::pair(aliases, &effects.aliases)}) {
      if (!field) continue;
      std::vector<std::string_view> names;
      for (const Json name : field->items()) names.push_back(name.string());
      node.FindOperands(names, *places);
    }
    return effects;
  }

  Args ReadArgs(Json json, NodeRecord& node) {
    const auto items = json.items();
    Args args;
    args.reserve(items.size());
    for (const Json item : items) args.push_back(ReadArg(item, node));
    return args;
  }

  Arg ReadArg(Json json, NodeRecord& node) {
    switch (json.kind()) {
      case Kind::kNull:
        return {};
      case Kind::kBool:
        return json.flag();
      case Kind::kInteger:
        return json.integer();
      case Kind::kFloat:
        return json.real();
      case Kind::kString:
        return std::string(json.string());
      case Kind::kArray:
        return Compound{Compound::Kind::kList, ReadArgs(json, node)};
      case Kind::kObject:
      case Kind::kStreamed:
        break;
    }
    const auto members = json.members();
    if (members.size() != 1) Fail("an argument that is an object has one key, such as 'node'");
    return ReadTagged(members[0].first, members[0].second, node);
  }

  Arg ReadTagged(std::string_view tag, Json json, NodeRecord& node) {
    if (tag == "node") return node.Mention(pool_.Store(json.string()));
    if (tag == "tuple") return Compound{Compound::Kind::kTuple, ReadArgs(json, node)};
    if (tag == "size") return ReadSize(json);
    if (tag == "dtype") return ParseDType(json.string());
    if (tag == "device") return Named{Named::Kind::kDevice, std::string(json.string())};
    if (tag == "layout") return Named{Named::Kind::kLayout, WithoutTorch(json.string())};
    if (tag == "memory_format") return Arg::MemoryFormat(WithoutTorch(json.string()));
    if (tag == "ellipsis") return Named{Named::Kind::kEllipsis};
    if (tag == "float") {
      constexpr double kInfinity = std::numeric_limits<double>::infinity();
      constexpr std::array kValues = {kInfinity, -kInfinity,
                                      std::numeric_limits<double>::quiet_NaN()};
      if (json.kind() != Kind::kString) return json.real();
      return kValues[ParseChoice("float", json.string(), {"inf", "-inf", "nan"})];
    }
    if (tag == "slice" || tag == "complex") {
      Compound parts{tag == "slice" ? Compound::Kind::kSlice : Compound::Kind::kComplex,
                     ReadArgs(json, node)};
      CheckCompound(parts);
      return parts;
    }
    if (tag == "dict") {
      Compound dict{Compound::Kind::kDict};
      for (const auto& [key, value] : json.members()) {
        dict.items.insert(dict.items.end(), {std::string(key), ReadArg(value, node)});
      }
      return dict;
    }
    Fail("unknown kind of argument '{}'{}", tag,
         Suggest(tag, {"node", "tuple", "slice", "dict", "ellipsis", "float", "complex", "dtype",
                       "device", "layout", "memory_format", "size"}));
  }

  Module& module_;
  Pool& pool_;
  bool met_symbols_ = false;
};

// Whether the path leads to a graph's nodes: [forward | backward] (subgraphs NAME)* nodes.
bool LeadsToNodes(absl::Span<const std::string_view> path) {
  if (!path.empty() && (path[0] == "forward" || path[0] == "backward")) path.remove_prefix(1);
  while (path.size() > 2 && path[0] == "subgraphs") path.remove_prefix(2);
  return path.size() == 1 && path[0] == "nodes";
}

class FileReader {
 public:
  FileReader(std::string_view text, Module& module) : module_(module), nodes_(module) {
    const auto is_long = [this](absl::Span<const std::string_view> path) {
      in_history_ = path.size() == 1 && path[0] == "history";
      return in_history_ || LeadsToNodes(path);
    };
    tape_ = ParseJson(text, {is_long, [this](size_t list, Json item) { Add(list, item); }},
                      R"(A graph is UTF-8 JSON, with infinity and NaN written {"float": "inf"} )"
                      R"(and {"float": "nan"})");
  }

  Json root() const { return {tape_, 0}; }
  bool met_symbols() const { return nodes_.met_symbols(); }

  ModuleRecord Finish() {
    // A newer version explains any other trouble, wherever in the file it is stated.
    IfPresent(root().Find("version"), "version", [](Json field) { CheckVersion(field.integer()); });
    const auto [version, stage, numerics, symbols, locations, nodes, subgraphs, forward, backward,
                saved, tangents, history, meta] =
        root().Fields({"version", "stage", "numerics", "symbols", "locations", "nodes", "subgraphs",
                       "forward", "backward", "saved", "tangents", "history", "meta"});
    if (first_failure_) throw Invalid(*first_failure_);
    IfPresent(stage, "stage", [&](Json field) {
      module_.stage = Stage(ParseChoice("stage", field.string(), kStageNames));
    });
    IfPresent(numerics, "numerics", [&](Json field) {
      module_.numerics = Numerics(ParseChoice("class", field.string(), kNumericsNames));
    });
    IfPresent(locations, "locations", [&](Json field) {
      for (const Json item : field.items()) {
        At([&] { return fmt::format("entry {}", module_.locations.size()); },
           [&] { module_.locations.push_back(ReadLocation(item)); });
      }
    });
    if (history && !history->streamed()) Fail("'history' must be a list");
    if (meta) module_.meta = meta->Dump();

    if (!forward && !backward && !saved && !tangents) return {TakeGraph(nodes, subgraphs)};
    if (nodes || subgraphs) Fail("a file has either 'nodes', or 'forward' and 'backward'");
    ModuleRecord record{TakeGraph(Required(forward, "forward")),
                        TakeGraph(Required(backward, "backward"))};
    IfPresent(saved, "saved", [&](Json field) {
      for (const Json item : field.items()) {
        const auto [from, to] = item.Fields({"forward", "backward"});
        record.saved.emplace_back(Required(from, "forward").string(),
                                  Required(to, "backward").string());
      }
    });
    IfPresent(tangents, "tangents", [&](Json field) {
      for (const Json item : field.items()) {
        record.tangents.emplace_back();
        if (item.kind() != Kind::kNull) record.tangents.back() = item.string();
      }
    });
    return record;
  }

 private:
  void Add(size_t list, Json node) {
    if (first_failure_) return;
    if (list >= lists_.size()) lists_.resize(list + 1);
    try {
      if (in_history_) return ReadOrigin(node, *module_.pool, module_.origins);
      lists_[list].push_back(nodes_.Read(node));
    } catch (const Error& error) {
      first_failure_ = error.what();
      if (in_history_) return;
      const std::optional<Json> name = node.Find("name");
      first_failure_ = name && name->kind() == Kind::kString && !name->string().empty()
                           ? fmt::format("node '{}': {}", name->string(), error.what())
                           : fmt::format("nodes[{}]: {}", lists_[list].size(), error.what());
    }
  }

  GraphRecord TakeGraph(Json json) {
    const auto [nodes, subgraphs] = json.Fields({"nodes", "subgraphs"});
    return TakeGraph(nodes, subgraphs);
  }

  GraphRecord TakeGraph(const std::optional<Json>& nodes, const std::optional<Json>& subgraphs) {
    const std::optional<size_t> list = Required(nodes, "nodes").streamed();
    if (!list) Fail("'nodes' must be a list");
    GraphRecord graph;
    if (*list < lists_.size()) graph.nodes = std::move(lists_[*list]);
    IfPresent(subgraphs, "subgraphs", [&](Json field) {
      for (const auto& [name, json] : field.members()) {
        graph.subgraphs.push_back(TakeGraph(json));
        graph.subgraphs.back().name = name;
      }
    });
    return graph;
  }

  Module& module_;
  NodeReader nodes_;
  JsonTape tape_;
  std::deque<std::deque<NodeRecord>> lists_;
  bool in_history_ = false;  // The list that is being streamed.
  std::optional<std::string> first_failure_;
};

Symbol ReadSymbol(std::string_view name, Json json) {
  const auto [min, max, example] = json.Fields({"min", "max", "example"});
  Symbol symbol{std::string(name)};
  IfPresent(min, "min", [&](Json field) { symbol.min = field.integer(); });
  IfPresent(max, "max", [&](Json field) { symbol.max = field.integer(); });
  IfPresent(example, "example", [&](Json field) { symbol.example = field.integer(); });
  return symbol;
}

Symbols ReadSymbols(Json json) {
  Symbols symbols;
  for (const auto& [name, facts] : json.members()) {
    const Symbol symbol =
        At([&] { return fmt::format("'{}'", name); }, [&] { return ReadSymbol(name, facts); });
    CheckSymbol(symbol);
    symbols.emplace(name, symbol);
  }
  return symbols;
}

}  // namespace

Module ReadJson(std::string_view text, const OpTable& ops, Author author) {
  Module module;
  FileReader reader(text, module);
  ModuleRecord record = reader.Finish();
  IfPresent(reader.root().Find("symbols"), "symbols",
            [&](Json field) { module.symbols = ReadSymbols(field); });
  // Sizes carry their symbols' ranges, which a file may state after its nodes.
  if (reader.met_symbols() && !module.symbols.empty()) {
    module = Module{.symbols = std::move(module.symbols)};
    record = FileReader(text, module).Finish();
  }
  record.graph.is_traced = author == Author::kTracer;
  if (record.backward) record.backward->is_traced = record.graph.is_traced;
  Link(record, ops, module);
  return module;
}

}  // namespace graphopt
