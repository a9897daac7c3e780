#include <algorithm>
#include <cmath>

#include "formats/output.h"
#include "formats/record.h"
#include "formats/scanner.h"
#include "formats/text.h"

namespace graphopt {
namespace {

bool IsDottedName(std::string_view target) {
  const size_t dot = target.find('.');
  if (dot == std::string_view::npos || IsReservedWord(target.substr(0, dot))) return false;
  return std::ranges::all_of(std::views::split(target, '.'),
                             [](auto part) { return IsIdentifier({part.begin(), part.end()}); });
}

class Printer {
 public:
  Printer(const Module& module, History history) : module_(module), history_(module, history) {}

  std::string Print() && {
    PrintHeader();
    PrintGraph(module_.backward ? "forward" : "graph", module_.graph, "");
    if (module_.backward) PrintBackward(*module_.backward);
    if (history_.log().size() > 0) PrintHistory(history_.log());
    return std::move(out_).Take();
  }

  std::string Print(const NodeRecord& node) && {
    PrintName(node.label.name);
    if (node.syntax->kind == NodeKind::kOutput) out_ << ": ";
    PrintDefinition(node);
    return std::move(out_).Take();
  }

 private:
  void PrintHeader() {
    out_ << "graphopt " << kFormatVersion << " " << kStageNames[static_cast<size_t>(module_.stage)]
         << "\n";
    if (module_.numerics != Numerics::kBitExact) {
      out_ << "numerics " << kNumericsNames[static_cast<size_t>(module_.numerics)] << "\n";
    }
    if (!module_.meta.empty()) out_ << "meta " << Quoted{module_.meta} << "\n";
    for (const auto& [name, symbol] : module_.symbols) {
      out_ << "symbol " << name << "(min=" << symbol.min;
      if (symbol.max) out_ << ", max=" << *symbol.max;
      if (symbol.example) out_ << ", example=" << *symbol.example;
      out_ << ")\n";
    }
  }

  void PrintBackward(const Backward& pair) {
    PrintGraph("backward", pair.graph, "");
    for (size_t i = 0; i < pair.saved.size(); ++i) {
      out_ << "saved ";
      PrintName(module_.graph.label(module_.saved_value(i)).name);
      out_ << " -> ";
      PrintName(pair.graph[pair.saved[i]].label.name);
      out_ << "\n";
    }
    out_ << "tangents(";
    out_.Join(pair.tangents, ", ",
              [&](NodeId id) { id ? PrintName(pair.graph[id].label.name) : void(out_ << "None"); });
    out_ << ")\n";
  }

  void PrintHistory(const OriginLog& log) {
    out_ << "history {\n";
    for (const OriginId id : log.ids()) {
      const Origin& origin = log[id];
      out_ << "  " << id.index << ":";
      if (!origin.node.empty()) out_ << " @node(" << Quoted{origin.node} << ")";
      if (origin.location) PrintLocation(module_.locations[origin.location.index]);
      if (origin.made_by != nullptr)
        out_ << " @made_by(" << Quoted{origin.made_by->ToString()} << ")";
      if (!log.consumed(id).empty()) {
        out_ << " @from(";
        out_.Join(log.consumed(id), ", ", [&](OriginId each) { out_ << each.index; });
        out_ << ")";
      }
      if (origin.slices > 0) out_ << " @slices(" << origin.slices << ")";
      if (origin.removed_by != nullptr)
        out_ << " @removed_by(" << Quoted{origin.removed_by->ToString()} << ")";
      out_ << "\n";
    }
    out_ << "}\n";
  }

  void PrintGraph(std::string_view title, const Graph& graph, const std::string& indent) {
    out_ << indent << title << "(\n";
    bool in_body = false;
    ForEachRecord(graph, [&](const NodeRecord& node) {
      const bool is_input = node.syntax->kind == NodeKind::kPlaceholder;
      if (!is_input && !std::exchange(in_body, true)) out_ << indent << ") {\n";
      out_ << indent << "  ";
      PrintNode(node);
      PrintAnnotations(node);
      out_ << (is_input ? ",\n" : "\n");
    });
    for (const auto& [name, subgraph] : graph.subgraphs) {
      PrintGraph("subgraph " + Quote(name), subgraph, indent + "  ");
    }
    out_ << indent << "}\n";
  }

  void PrintNode(const NodeRecord& node) {
    PrintName(node.label.name);
    out_ << ": " << (node.is_tuple ? "(" : "");
    out_.Join(node.types, ", ", [&](const StatedType& type) { out_ << ToString(*type.type); });
    out_ << (node.is_tuple ? ")" : "");
    PrintDefinition(node);
  }

  void PrintDefinition(const NodeRecord& node) {
    const Syntax& syntax = *node.syntax;
    if (syntax.kind == NodeKind::kOutput) {
      out_ << "return ";
      PrintArg(syntax.args.front(), node);
    } else if (syntax.kind == NodeKind::kGetAttr) {
      out_ << " = attribute " << Quoted{syntax.target};
      if (syntax.value) PrintItems(" [", *syntax.value, "]", node);
    } else if (syntax.kind != NodeKind::kPlaceholder) {
      PrintCall(node);
    }
  }

  void PrintCall(const NodeRecord& node) {
    const Syntax& syntax = *node.syntax;
    out_ << " = ";
    if (syntax.kind == NodeKind::kCallMethod) {
      out_ << ".";
      PrintWord(syntax.target);
    } else if (syntax.kind == NodeKind::kCallModule) {
      out_ << "module " << Quoted{syntax.target};
    } else {
      IsDottedName(syntax.target) ? out_ << syntax.target : out_ << Quoted{syntax.target};
    }
    PrintItems("(", syntax.args, syntax.args.empty() || syntax.kwargs.empty() ? "" : ", ", node);
    out_.Join(syntax.kwargs, ", ", [&](const auto& keyword) {
      PrintWord(keyword.first);
      out_ << "=";
      PrintArg(keyword.second, node);
    });
    out_ << ")";
  }

  void PrintAnnotations(const NodeRecord& node) {
    const Syntax& syntax = *node.syntax;
    const bool has_source =
        syntax.kind == NodeKind::kPlaceholder || syntax.kind == NodeKind::kOutput;
    if (has_source && !syntax.target.empty()) out_ << " @target(" << Quoted{syntax.target} << ")";
    if (syntax.role != Role::kInput) out_ << " @" << kRoleNames[static_cast<size_t>(syntax.role)];
    if (!syntax.alias_group.empty()) out_ << " @alias_group(" << Quoted{syntax.alias_group} << ")";
    if (!syntax.members.empty()) {
      out_ << " @members(";
      out_.Join(syntax.members, ", ", [&](const std::string& name) { out_ << Quoted{name}; });
      out_ << ")";
    }
    if (!node.mode.grad) out_ << " @no_grad";
    if (node.mode.autocast) out_ << " @autocast(" << ShortName(*node.mode.autocast) << ")";
    if (syntax.effects) PrintEffects(*syntax.effects, node);
    if (node.label.location) PrintLocation(module_.locations[node.label.location.index]);
    if (const OriginId origin = history_[node.label.origin])
      out_ << " @origin(" << origin.index << ")";
    if (!node.label.meta.empty()) out_ << " @meta(" << Quoted{node.label.meta} << ")";
  }

  void PrintLocation(const Location& location) {
    out_ << " @at(" << Quoted{location.file} << ", " << location.line;
    if (!location.module.empty()) out_ << ", module=" << Quoted{location.module};
    if (!location.code.empty()) out_ << ", code=" << Quoted{location.code};
    out_ << ")";
  }

  void PrintEffects(const Effects& effects, const NodeRecord& node) {
    if (effects == Effects()) out_ << " @pure";
    for (const auto& [word, places] :
         {std::pair("writes", &effects.writes), {"aliases", &effects.aliases}}) {
      if (places->empty()) continue;
      out_ << " @" << word << "(";
      out_.Join(node.OperandNames(*places), ", ", [&](std::string_view name) { PrintName(name); });
      out_ << ")";
    }
    out_ << (effects.random ? " @random" : "") << (effects.ordered ? " @ordered" : "");
  }

  void PrintWord(std::string_view word) {
    IsIdentifier(word) ? out_ << word : out_ << Quoted{word};
  }

  void PrintName(std::string_view name) {
    IsIdentifier(name) && !IsReservedWord(name) ? out_ << name : out_ << "%" << Quoted{name};
  }

  void PrintItems(std::string_view open, const Args& items, std::string_view close,
                  const NodeRecord& node) {
    out_ << open;
    out_.Join(items, ", ", [&](const Arg& item) { PrintArg(item, node); });
    out_ << close;
  }

  void PrintArg(const Arg& arg, const NodeRecord& node) {
    if (const Ref* ref = arg.get_if<Ref>()) {
      PrintName(node.operands[ref->index]);
    } else if (const Size* size = arg.get_if<Size>()) {
      size->is_constant() ? out_ << size->constant() : out_ << "size(" << size->ToString() << ")";
    } else if (arg.is(Compound::Kind::kList)) {
      PrintItems("[", arg.items(), "]", node);
    } else if (arg.is(Compound::Kind::kTuple)) {
      PrintItems("(", arg.items(), ")", node);
    } else if (const Compound* compound = arg.get_if<Compound>()) {
      out_ << kCompoundKindNames[static_cast<size_t>(compound->kind)];
      PrintItems("(", arg.items(), ")", node);
    } else if (const bool* flag = arg.get_if<bool>()) {
      out_ << (*flag ? "True" : "False");
    } else if (const Float* number = arg.get_if<Float>()) {
      std::isfinite(number->value) ? out_ << number->value : out_ << NonFiniteName(number->value);
    } else if (const std::string* text = arg.get_if<std::string>()) {
      out_ << Quoted{*text};
    } else if (const DType* dtype = arg.get_if<DType>()) {
      out_ << "torch." << Name(*dtype);
    } else if (arg.is(Named::Kind::kEllipsis)) {
      out_ << "...";
    } else if (const Named* named = arg.get_if<Named>()) {
      out_ << kNamedKindNames[static_cast<size_t>(named->kind)] << "(" << Quoted{named->name}
           << ")";
    } else {
      out_ << "None";
    }
  }

  const Module& module_;
  SavedHistory history_;
  Output out_;
};

}  // namespace

bool IsReservedWord(std::string_view name) {
  constexpr auto kWords = std::to_array<std::string_view>(
      {"None", "True", "False", "inf", "nan", "return", "subgraph", "attribute", "module"});
  return std::ranges::find(kWords, name) != kWords.end();
}

std::string PrintText(const Module& module, History history) {
  return Printer(module, history).Print();
}

std::string PrintNode(const Module& module, const NodeRecord& node) {
  return Printer(module, History::kOmit).Print(node);
}

}  // namespace graphopt
