#include <cmath>

#include "formats/json.h"
#include "formats/output.h"
#include "formats/record.h"

namespace graphopt {
namespace {

void WriteSize(Output& out, const Size& size) {
  size.is_constant() ? out << size.constant() : out << Quoted{size.ToString()};
}

void WriteType(Output& out, const StatedType& stated) {
  const Type& type = *stated.type;
  if (type.kind == Type::Kind::kUnknown || type.kind == Type::Kind::kNone) {
    out << Quoted{ToString(type)};
    return;
  }
  Object object(out);
  const auto write_size = [&](const Size& size) { WriteSize(out, size); };
  if (!type.is_tensor()) {
    object.Text("scalar", ToString(Type{.kind = type.kind}));
    if (type.value) WriteSize(object.Key("value"), *type.value);
    return;
  }
  object.Text("dtype", Name(type.dtype));
  WriteList(object.Key("shape"), type.shape, write_size);
  if (stated.has_strides) WriteList(object.Key("strides"), type.strides, write_size);
  if (stated.has_device) object.Text("device", type.device);
  if (stated.has_requires_grad)
    object.Key("requires_grad") << (type.requires_grad ? "true" : "false");
}

class NodeWriter {
 public:
  NodeWriter(Output& out, const NodeRecord& node) : out_(out), node_(node) {}

  void Write(OriginId origin) {
    const Syntax& syntax = *node_.syntax;
    Object object(out_);
    object.Text("name", node_.label.name);
    object.Text("op", kNodeKindNames[static_cast<size_t>(syntax.kind)]);
    object.Text("target", syntax.target);
    if (!syntax.args.empty()) WriteArgs(object.Key("args"), syntax.args);
    if (!syntax.kwargs.empty()) {
      Object kwargs(object.Key("kwargs"));
      for (const auto& [keyword, arg] : syntax.kwargs) WriteArg(kwargs.Key(keyword), arg);
    }
    if (syntax.value) WriteArgs(object.Key("value"), *syntax.value);
    if (node_.is_tuple) {
      WriteList(object.Key("type"), node_.types,
                [&](const StatedType& type) { WriteType(out_, type); });
    } else if (!node_.types.empty()) {
      WriteType(object.Key("type"), node_.types.front());
    }
    if (node_.mode != Mode()) {
      Object mode(object.Key("mode"));
      if (!node_.mode.grad) mode.Key("grad") << "false";
      if (node_.mode.autocast) mode.Text("autocast", Name(*node_.mode.autocast));
    }
    if (syntax.effects) WriteEffects(object.Key("effects"), *syntax.effects);
    object.Text("alias_group", syntax.alias_group);
    if (syntax.role != Role::kInput)
      object.Text("role", kRoleNames[static_cast<size_t>(syntax.role)]);
    if (!syntax.members.empty()) {
      WriteList(object.Key("members"), syntax.members,
                [&](const std::string& name) { out_ << Quoted{name}; });
    }
    if (node_.label.location) object.Key("location") << node_.label.location.index;
    if (origin) object.Key("origin") << origin.index;
    if (!node_.label.meta.empty()) object.Key("meta") << node_.label.meta;
  }

 private:
  void WriteEffects(Output& out, const Effects& effects) const {
    Object object(out);
    if (!effects.writes.empty()) WriteNames(object.Key("writes"), effects.writes);
    if (!effects.aliases.empty()) WriteNames(object.Key("aliases"), effects.aliases);
    if (effects.random) object.Key("random") << "true";
    if (effects.ordered) object.Key("ordered") << "true";
  }

  void WriteNames(Output& out, absl::Span<const uint32_t> places) const {
    WriteList(out, node_.OperandNames(places), [&](std::string_view name) { out << Quoted{name}; });
  }

  void WriteArgs(Output& out, const Args& args) const {
    WriteList(out, args, [&](const Arg& arg) { WriteArg(out, arg); });
  }

  void WriteArg(Output& out, const Arg& arg) const {
    if (const Ref* ref = arg.get_if<Ref>()) {
      Object(out).Text("node", node_.operands[ref->index]);
    } else if (const Size* size = arg.get_if<Size>()) {
      size->is_constant() ? WriteSize(out, *size) : Object(out).Text("size", size->ToString());
    } else if (const Compound* compound = arg.get_if<Compound>()) {
      WriteCompound(out, *compound);
    } else if (const bool* flag = arg.get_if<bool>()) {
      out << (*flag ? "true" : "false");
    } else if (const Float* number = arg.get_if<Float>()) {
      WriteFloat(out, number->value);
    } else if (const std::string* text = arg.get_if<std::string>()) {
      out << Quoted{*text};
    } else if (const DType* dtype = arg.get_if<DType>()) {
      Object(out).Text("dtype", Name(*dtype));
    } else if (arg.is(Named::Kind::kEllipsis)) {
      Object(out).Key("ellipsis") << "null";
    } else if (const Named* named = arg.get_if<Named>()) {
      Object(out).Key(kNamedKindNames[static_cast<size_t>(named->kind)]) << Quoted{named->name};
    } else {
      out << "null";
    }
  }

  static void WriteFloat(Output& out, double value) {
    if (std::isfinite(value)) {
      out << value;
    } else {
      Object(out).Text("float", NonFiniteName(value));
    }
  }

  void WriteCompound(Output& out, const Compound& compound) const {
    if (compound.kind == Compound::Kind::kList) return WriteArgs(out, compound.items);
    Object tagged(out);
    tagged.Key(kCompoundKindNames[static_cast<size_t>(compound.kind)]);
    if (compound.kind != Compound::Kind::kDict) return WriteArgs(out, compound.items);
    Object dict(out);
    for (size_t i = 0; i < compound.items.size(); i += 2) {
      WriteArg(dict.Key(compound.items[i].get<std::string>()), compound.items[i + 1]);
    }
  }

  Output& out_;
  const NodeRecord& node_;
};

void WriteGraph(Output& out, Object& object, const Graph& graph, const SavedHistory& history) {
  object.Key("nodes") << "[";
  std::string_view separator = kItemPerLine;
  ForEachRecord(graph, [&](const NodeRecord& node) {
    NodeWriter(out << std::exchange(separator, ",\n  "), node).Write(history[node.label.origin]);
    out.FlushIfLong();
  });
  out << "]";
  if (graph.subgraphs.empty()) return;
  Object subgraphs(object.Key("subgraphs"));
  for (const auto& [name, subgraph] : graph.subgraphs) {
    Object inner(subgraphs.Key(name));
    WriteGraph(out, inner, subgraph, history);
  }
}

void WriteHeader(Object& file, const Module& module) {
  file.Key("version") << kFormatVersion;
  file.Text("stage", kStageNames[static_cast<size_t>(module.stage)]);
  if (module.numerics != Numerics::kBitExact) {
    file.Text("numerics", kNumericsNames[static_cast<size_t>(module.numerics)]);
  }
  if (!module.meta.empty()) file.Key("meta") << module.meta;
  if (!module.symbols.empty()) {
    Object symbols(file.Key("symbols"));
    for (const auto& [name, symbol] : module.symbols) {
      Object facts(symbols.Key(name));
      facts.Key("min") << symbol.min;
      if (symbol.max) facts.Key("max") << *symbol.max;
      if (symbol.example) facts.Key("example") << *symbol.example;
    }
  }
  if (!module.locations.empty()) WriteLocations(file.Key("locations"), module.locations);
}

void WritePair(Output& out, Object& file, const Module& module, const SavedHistory& history) {
  const Backward& pair = *module.backward;
  for (const auto& [key, graph] :
       {std::pair("forward", &module.graph), {"backward", &pair.graph}}) {
    Object object(file.Key(key));
    WriteGraph(out, object, *graph, history);
  }
  const auto write_saved = [&](size_t index) {
    Object object(out);
    object.Text("forward", module.graph.label(module.saved_value(index)).name);
    object.Text("backward", pair.graph[pair.saved[index]].label.name);
  };
  WriteList(file.Key("saved"), std::views::iota(size_t{0}, pair.saved.size()), write_saved,
            kItemPerLine);
  WriteList(file.Key("tangents"), pair.tangents,
            [&](NodeId id) { id ? out << Quoted{pair.graph[id].label.name} : out << "null"; });
}

void WriteModule(Output& out, const Module& module, const SavedHistory& history) {
  Object file(out);
  WriteHeader(file, module);
  module.backward ? WritePair(out, file, module, history)
                  : WriteGraph(out, file, module.graph, history);
  if (history.log().size() > 0) WriteOrigins(file.Key("history"), history.log());
}

}  // namespace

ByteSource StreamJson(const Module& module, History history) {
  return [&module, history](const ByteSink& sink) {
    Output out(sink);
    WriteModule(out, module, SavedHistory(module, history));
    (out << "\n").Flush();
  };
}

std::string WriteJson(const Module& module, History history) {
  // Untouched pages cost nothing, whereas growing would hold the text twice.
  constexpr size_t kBytesPerNode = 400;
  std::string text;
  text.reserve(module.graph.id_limit() * kBytesPerNode);
  StreamJson(module, history)([&](std::string_view piece) { text += piece; });
  return text;
}

}  // namespace graphopt
