// A description is written as a graph file and read back, so that it meets the same checks.
#include <map>
#include <nlohmann/json.hpp>

#include "api/descriptions.h"
#include "io/json.h"
#include "io/record.h"

namespace graphopt {
namespace {

using Tree = nlohmann::ordered_json;
using Kind = Argument::Kind;

Tree ToJson(const Argument& argument);

template <class Item, class Convert = Tree (*)(const Argument&)>
Tree ListOf(const std::vector<Item>& items, const Convert& convert = &ToJson) {
  Tree list = Tree::array();
  for (const Item& item : items) list.push_back(convert(item));
  return list;
}

Tree ToJson(const Argument& argument) {
  constexpr auto kTags =
      std::to_array<const char*>({"node", "size", "dtype", "device", "layout", "memory_format",
                                  "list", "tuple", "slice", "dict", "complex"});
  switch (argument.kind) {
    case Kind::kNone:
      return nullptr;
    case Kind::kEllipsis:
      return {{"ellipsis", nullptr}};
    case Kind::kBool:
      return argument.integer != 0;
    case Kind::kInt:
      return argument.integer;
    case Kind::kFloat:
      if (std::isfinite(argument.number)) return argument.number;
      return {{"float", NonFiniteName(argument.number)}};
    case Kind::kString:
      return argument.text;
    case Kind::kList:
      return ListOf(argument.items);
    case Kind::kDict: {
      if (argument.items.size() % 2 != 0) Fail("a dict has a key without a value");
      Tree dict = Tree::object();
      for (size_t i = 0; i < argument.items.size(); i += 2)
        dict[argument.items[i].text] = ToJson(argument.items[i + 1]);
      return {{"dict", dict}};
    }
    default:
      return {{kTags.at(static_cast<size_t>(argument.kind) - static_cast<size_t>(Kind::kNode)),
               argument.kind < Kind::kList ? Tree(argument.text) : ListOf(argument.items)}};
  }
}

Tree SizeToJson(const Argument& size) {
  return size.kind == Kind::kSize ? Tree(size.text) : ToJson(size);
}

Tree TypeToJson(const ValueType& type) {
  const std::string kind = ToString(Type{.kind = Type::Kind(type.kind)});
  if (type.kind < ValueType::Kind::kTensor) return kind;
  if (type.kind > ValueType::Kind::kTensor) {
    Tree scalar = {{"scalar", kind}};
    if (type.value.kind != Kind::kNone) scalar["value"] = SizeToJson(type.value);
    return scalar;
  }
  Tree tensor = {{"dtype", type.dtype}, {"shape", ListOf(type.shape, SizeToJson)}};
  if (!type.strides.empty()) tensor["strides"] = ListOf(type.strides, SizeToJson);
  if (!type.device.empty()) tensor["device"] = type.device;
  if (type.requires_grad) tensor["requires_grad"] = *type.requires_grad;
  return tensor;
}

class FileWriter {
 public:
  Tree Write(const ProgramDescription& program) {
    Tree file = {{"version", kFormatVersion}, {"stage", program.stage}};
    for (const auto& [name, min, max, example] : program.symbols) {
      Tree& symbol = file["symbols"][name] = {{"min", min}};
      if (max) symbol["max"] = *max;
      if (example) symbol["example"] = *example;
    }
    const auto write_node = [this](const NodeDescription& node) { return WriteNode(node); };
    Tree nodes = ListOf(program.nodes, write_node);
    if (program.backward.empty()) {
      file["nodes"] = std::move(nodes);
    } else {
      file["forward"]["nodes"] = std::move(nodes);
      file["backward"]["nodes"] = ListOf(program.backward, write_node);
      file["saved"] = ListOf(program.saved, [](const auto& names) {
        return Tree{{"forward", names.first}, {"backward", names.second}};
      });
      file["tangents"] = ListOf(program.tangents, [](const std::string& name) {
        return name.empty() ? Tree() : Tree(name);
      });
    }
    file["locations"] = std::move(locations_);
    return file;
  }

 private:
  Tree WriteNode(const NodeDescription& node) {
    Tree json = {{"name", node.name}, {"op", node.op}};
    if (!node.target.empty()) json["target"] = node.target;
    if (!node.args.empty()) json["args"] = ListOf(node.args);
    for (const auto& [keyword, argument] : node.kwargs) json["kwargs"][keyword] = ToJson(argument);
    if (node.value) json["value"] = ListOf(*node.value);
    if (node.returns_tuple || node.types.size() > 1) {
      json["type"] = ListOf(node.types, TypeToJson);
    } else if (!node.types.empty()) {
      json["type"] = TypeToJson(node.types.front());
    }
    if (!node.grad) json["mode"]["grad"] = false;
    if (!node.autocast.empty()) json["mode"]["autocast"] = node.autocast;
    if (!node.alias_group.empty()) json["alias_group"] = node.alias_group;
    if (!node.members.empty()) json["members"] = node.members;
    if (node.role != "input") json["role"] = node.role;

    const auto& [file, line, code, module] = node.location;
    const Location location{file, line, code, module};
    if (location == Location()) return json;
    const auto [entry, is_new] = indices_.emplace(location, locations_.size());
    if (is_new)
      locations_.push_back({{"file", file}, {"line", line}, {"code", code}, {"module", module}});
    json["location"] = entry->second;
    return json;
  }

  Tree locations_ = Tree::array();
  std::map<Location, size_t> indices_;
};

}  // namespace

Module BuildModule(const ProgramDescription& description, const OpTable& ops) {
  try {
    return ReadJson(FileWriter().Write(description).dump(), ops);
  } catch (const Tree::type_error& error) {
    Fail("a name or a string of the description is not UTF-8: {}", error.what());
  }
}

}  // namespace graphopt
