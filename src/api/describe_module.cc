#include "analysis/node_call.h"
#include "api/boundary.h"
#include "api/descriptions.h"
#include "explain/provenance.h"
#include "formats/record.h"

namespace graphopt {
namespace {

using Kind = Argument::Kind;

Argument Describe(const Size& size) {
  return size.is_constant() ? Argument(size.constant()) : Argument::Size(size.ToString());
}

std::vector<Argument> Describe(const Args& args, const NodeRecord& node);

Argument Describe(const Arg& arg, const NodeRecord& node) {
  // The public kinds are in the order of the internal ones.
  const auto after = [](Kind first, auto kind) {
    return Kind(static_cast<int>(first) + static_cast<int>(kind));
  };
  if (arg.is<bool>()) return arg.get<bool>();
  if (arg.is<Size>()) return Describe(arg.get<Size>());
  if (arg.is<Float>()) return arg.get<Float>().value;
  if (arg.is<std::string>()) return {Kind::kString, arg.get<std::string>()};
  if (arg.is<Ref>()) return Argument::Node(std::string(node.operands[arg.get<Ref>().index]));
  if (arg.is<DType>()) return {Kind::kDType, std::string(Name(arg.get<DType>()))};
  if (arg.is(Named::Kind::kEllipsis)) return {Kind::kEllipsis, ""};
  if (arg.is<Named>()) return {after(Kind::kDevice, arg.get<Named>().kind), arg.get<Named>().name};
  if (arg.is_none()) return {};
  return Argument::List(Describe(arg.items(), node), after(Kind::kList, arg.get<Compound>().kind));
}

std::vector<Argument> Describe(const Args& args, const NodeRecord& node) {
  std::vector<Argument> arguments;
  arguments.reserve(args.size());
  for (const Arg& arg : args) arguments.push_back(Describe(arg, node));
  return arguments;
}

ValueType Describe(const Type& type) {
  ValueType described{.kind = ValueType::Kind(type.kind), .dtype = ""};
  if (type.value) described.value = Describe(*type.value);
  if (!type.is_tensor()) return described;
  described.dtype = Name(type.dtype);
  for (const Size& size : type.shape) described.shape.push_back(Describe(size));
  for (const Size& stride : type.strides) described.strides.push_back(Describe(stride));
  described.device = type.device;
  described.requires_grad = type.requires_grad;
  return described;
}

template <class NameOf>
std::optional<EffectsDescription> Describe(const Effects& effects, const NameOf& name_of) {
  if (effects.barrier) return std::nullopt;
  const auto names = [&](absl::Span<const uint32_t> operands) {
    std::vector<std::string> distinct;
    absl::flat_hash_set<std::string_view> seen;
    for (const uint32_t operand : operands) {
      if (seen.insert(name_of(operand)).second) distinct.emplace_back(name_of(operand));
    }
    return distinct;
  };
  return {{names(effects.writes), names(effects.aliases), effects.random, effects.ordered}};
}

std::vector<NodeDescription> Describe(const Module& module, const Graph& graph) {
  std::vector<NodeDescription> nodes;
  absl::flat_hash_map<const Node*, NodeId> ids;
  for (const NodeId id : graph.nodes()) ids[&graph[id]] = id;
  Provenance provenance(module.origins);
  ForEachRecord(graph, [&](const NodeRecord& record) {
    const Syntax& syntax = *record.syntax;
    NodeDescription& node = nodes.emplace_back(NodeDescription{
        .name = std::string(record.label.name),
        .op = std::string(kNodeKindNames[static_cast<size_t>(syntax.kind)]),
        .target = syntax.target,
        .args = Describe(syntax.args, record),
        .returns_tuple = record.is_tuple,
        .grad = record.mode.grad,
        .autocast = std::string(record.mode.autocast ? Name(*record.mode.autocast) : ""),
        .alias_group = syntax.alias_group,
        .role = std::string(kRoleNames[static_cast<size_t>(syntax.role)]),
        .location = ToSourceLine(module, record.label.location),
        .members = syntax.members,
        .known_effects = EffectsDescription(),
        .meta = std::string(record.label.meta)});
    if (syntax.effects)
      node.effects = Describe(*syntax.effects, [&](uint32_t i) { return record.operands[i]; });
    if (const auto id = ids.find(record.node); id != ids.end()) {
      node.known_effects = Describe(EffectsOf(graph, id->second), [&](uint32_t i) {
        return graph.label(graph.operand(id->second, i)).name;
      });
    }
    for (const auto& [keyword, arg] : syntax.kwargs)
      node.kwargs.emplace_back(keyword, Describe(arg, record));
    for (const StatedType& stated : record.types) node.types.push_back(Describe(*stated.type));
    if (syntax.value) node.value = Describe(*syntax.value, record);
    for (const OriginId source : provenance.SourcesOf(record.label.origin))
      node.sources.emplace_back(module.origins[source].node);
    if (const Cause* cause = module.origins[record.label.origin].made_by)
      node.made_by = cause->ToString();
  });
  return nodes;
}

std::vector<SubgraphDescription> DescribeSubgraphs(const Module& module, const Graph& graph) {
  std::vector<SubgraphDescription> subgraphs;
  subgraphs.reserve(graph.subgraphs.size());
  for (const auto& [name, inner] : graph.subgraphs)
    subgraphs.push_back({name, Describe(module, inner), DescribeSubgraphs(module, inner)});
  return subgraphs;
}

}  // namespace

ProgramDescription DescribeModule(const Module& module) {
  ProgramDescription program{Describe(module, module.graph),
                             std::string(kStageNames[static_cast<size_t>(module.stage)])};
  for (const auto& [name, symbol] : module.symbols)
    program.symbols.push_back({name, symbol.min, symbol.max, symbol.example});
  program.subgraphs = DescribeSubgraphs(module, module.graph);
  program.numerics = kNumericsNames[static_cast<size_t>(module.numerics)];
  program.meta = module.meta;
  if (!module.backward) return program;
  const auto& [backward, saved, tangents] = *module.backward;
  program.backward = Describe(module, backward);
  program.backward_subgraphs = DescribeSubgraphs(module, backward);
  for (size_t i = 0; i < saved.size(); ++i) {
    program.saved.emplace_back(module.graph.label(module.saved_value(i)).name,
                               backward[saved[i]].label.name);
  }
  for (const NodeId id : tangents) program.tangents.emplace_back(id ? backward[id].label.name : "");
  return program;
}

}  // namespace graphopt
