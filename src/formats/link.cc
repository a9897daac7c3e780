// Builds graphs from records.
#include <absl/container/flat_hash_map.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "analysis/recorded_types.h"
#include "analysis/typer.h"
#include "analysis/verify.h"
#include "formats/history.h"
#include "formats/names.h"
#include "formats/record.h"
#include "formats/record_typer.h"
#include "ir/limits.h"
#include "ir/long_sizes.h"
#include "ops/ambient_mode.h"
#include "ops/binding.h"

namespace graphopt {
namespace {

// What a name stands for: one value, or a tuple of consecutive results of one node.
struct Referent {
  ValueId first;
  uint32_t count = 1;
  bool is_tuple = false;
};

int64_t ToIndex(const Arg& arg) {
  const std::optional<int64_t> index = AsWholeNumber(arg);
  if (!index) Fail("a result's index must be an integer");
  return *index;
}

void CheckConstant(const Args& elements, const Type& type) {
  if (!type.is_tensor() || type.numel() != static_cast<int64_t>(elements.size()))
    Fail("it has {} values, but its type is {}", elements.size(), ToString(type));
  const auto is_real = [](const Arg& arg) {
    return arg.is<bool>() || arg.is<Size>() || arg.is<Float>();
  };
  const auto is_number = [&](const Arg& arg) {
    return arg.is(Compound::Kind::kComplex) ? std::ranges::all_of(arg.items(), is_real)
                                            : is_real(arg);
  };
  if (!std::ranges::all_of(elements, is_number)) Fail("its value must be a flat list of numbers");
}

void CheckForm(const NodeRecord& record) {
  const Syntax& syntax = *record.syntax;
  const bool has_arguments = !syntax.args.empty() || !syntax.kwargs.empty();
  if (!syntax.members.empty() && syntax.kind != NodeKind::kPlaceholder)
    Fail("only a placeholder has members");
  if (syntax.value && syntax.kind != NodeKind::kGetAttr) Fail("only a get_attr has a value");
  if (syntax.kind == NodeKind::kOutput) {
    if (syntax.args.size() != 1 || !syntax.kwargs.empty()) {
      Fail("an output has one argument: what the graph returns");
    }
    return;
  }
  if (syntax.kind != NodeKind::kPlaceholder && syntax.target.empty()) Fail("it needs a target");
  if (syntax.kind == NodeKind::kCallMethod && syntax.args.empty())
    Fail("a method needs a receiver");
  if (syntax.kind >= NodeKind::kCallFunction) return;
  if (has_arguments || record.is_tuple) Fail("only a call has arguments, or several results");
  if (record.types.empty() && (syntax.kind == NodeKind::kPlaceholder || syntax.value)) {
    Fail("it needs a type");
  }
  if (syntax.value) CheckConstant(*syntax.value, *record.types.front().type);
}

// How many more results and operands a file may ask for.
class ValueBudget {
 public:
  explicit ValueBudget(const ModuleRecord& record) {
    Earn(record.graph);
    if (record.backward) Earn(*record.backward);
  }

  void Spend(size_t count) {
    if (count > left_)
      Fail("the file asks for over {} results and operands that it does not name",
           kMaxImpliedValues);
    left_ -= count;
  }
  void Spend(const Types& results) {
    const bool has_parts = results.size() > 1;
    Spend(results.size() *
          (1 + (has_parts ? SymbolicLength(*results.front()) / kLengthPerValue : 0)));
  }

 private:
  void Earn(const GraphRecord& graph) {
    for (const NodeRecord& node : graph.nodes)
      left_ += 1 + node.operands.size() + node.types.size();
    for (const GraphRecord& subgraph : graph.subgraphs) Earn(subgraph);
  }

  size_t left_ = kMaxImpliedValues;
};

class Linker {
 public:
  Linker(const GraphRecord& record, Module& module, Typer& typer, ValueBudget& budget, Graph& graph)
      : record_(record),
        module_(module),
        pool_(*module.pool),
        typer_(typer, pool_, record.is_traced),
        budget_(budget),
        graph_(graph) {
    referents_.reserve(record.nodes.size());
    for (size_t i = 0; i < record.nodes.size(); ++i) {
      if (i + kLookAhead < record.nodes.size()) Prefetch(record.nodes[i + kLookAhead]);
      const NodeRecord& node = record.nodes[i];
      At([&] { return DescribeNode(module_, node.label); }, [&] { Add(node); });
    }
    if (!graph.last() || graph[graph.last()].kind() != NodeKind::kOutput) {
      Fail("the graph has no output node");
    }
    MarkUnreliableTypes(graph);
    for (const GraphRecord& subgraph : record.subgraphs) {
      Graph& inner = graph.subgraphs.emplace_back(Graph::Subgraph{subgraph.name}).graph;
      At([&] { return fmt::format("subgraph '{}'", subgraph.name); },
         [&] { const Linker linked(subgraph, module, typer, budget, inner); });
    }
  }

  ValueId FindValue(std::string_view name) const {
    const auto found = referents_.find(name);
    if (found == referents_.end() || found->second.is_tuple) Fail("no value is named '{}'", name);
    return found->second.first;
  }

  NodeId FindPlaceholder(std::string_view name) const {
    const NodeId id = graph_.producer(FindValue(name));
    if (graph_[id].kind() != NodeKind::kPlaceholder) Fail("'{}' is not a placeholder", name);
    return id;
  }

 private:
  // In a large graph, each name would otherwise be a cache miss.
  static constexpr size_t kLookAhead = 4;
  void Prefetch(const NodeRecord& record) const { referents_.prefetch(record.label.name); }

  void Add(const NodeRecord& record) {
    if (graph_.last() && graph_[graph_.last()].kind() == NodeKind::kOutput) {
      Fail("it comes after the output");
    }
    const LocationId location = record.label.location;
    if (location && location.index >= module_.locations.size()) {
      Fail("there is no location {}", location.index);
    }
    Label label = record.label;
    if (label.origin && label.origin.index >= module_.origins.input.begin) {
      Fail("its origin is {}, but the history has no such entry", label.origin.index);
    }
    label.origin = module_.origins.Add({.node = label.name, .location = location},
                                       {&record.label.origin, label.origin ? 1U : 0U});
    std::optional<Referent> referent = FoldGetItem(record, label);
    if (!referent) referent = AddNode(record, label);
    if (!referents_.emplace(label.name, *referent).second) {
      Fail("duplicate name: an earlier node has it too");
    }
    // The operand's old type no longer holds, so its name goes to the result, the same tensor.
    if (ChangesMetadataInPlace(*record.syntax) && !referent->is_tuple) {
      referents_[record.operands[record.syntax->args[0].get<Ref>().index]] = *referent;
    }
  }

  std::optional<Referent> FoldGetItem(const NodeRecord& record, const Label& label) {
    const Syntax& syntax = *record.syntax;
    if (record.operands.size() != 1 || syntax.args.size() != 2 || !syntax.args[0].is<Ref>() ||
        !syntax.target.ends_with(kGetItem) ||
        CanonicalTarget(syntax.kind, syntax.target) != kGetItem) {
      return std::nullopt;
    }
    const Referent tuple = Resolve(record, record.operands[0]);
    if (!tuple.is_tuple) return std::nullopt;
    const Arg& key = syntax.args[1];
    if (key.is(Compound::Kind::kSlice)) return SliceOf(tuple, key.items());
    const int64_t index = ToIndex(key), count = tuple.count;
    if (index < -count || index >= count) {
      Fail("index {} is out of range: '{}' has {} results", index, record.operands[0], count);
    }
    const ValueId value{tuple.first.index + static_cast<uint32_t>((index + count) % count)};
    if (!record.types.empty()) Restate(value, record.types.front());
    Label& current = graph_.label(value);
    if (current.name.empty()) {
      current = label;
    } else {
      current.origin = module_.origins.Add({.made_by = pool_.Intern(Cause{"read", "same-result"})},
                                           {current.origin, label.origin});
    }
    return Referent{value};
  }

  static std::optional<Referent> SliceOf(const Referent& tuple, const Args& bounds) {
    if (!bounds[2].is_none() && bounds[2] != Arg(1)) return std::nullopt;
    const int64_t count = tuple.count;
    const auto bound = [&](const Arg& arg, int64_t otherwise) {
      const int64_t index = arg.is_none() ? otherwise : ToIndex(arg);
      return static_cast<uint32_t>(
          std::clamp<int64_t>(index < 0 ? index + count : index, 0, count));
    };
    const uint32_t start = bound(bounds[0], 0), stop = std::max(start, bound(bounds[1], count));
    return Referent{{tuple.first.index + start}, stop - start, true};
  }

  Referent AddNode(const NodeRecord& record, const Label& label) {
    Node node{.syntax = record.syntax, .mode = record.mode, .label = label};
    CheckForm(record);
    const Values operands = ResolveOperands(record, node.syntax);
    Types results;
    if (node.is_call()) {
      node.mode = ambient_.Apply(record.mode);
      ambient_.Follow(*node.syntax);
      results = At([&] { return record.syntax->target; },
                   [&] { return typer_.TypeCall(record, TypesOf(graph_, operands), node); });
    } else if (node.kind() != NodeKind::kOutput) {
      results = typer_.StatedTypes(record);
    }
    budget_.Spend(results);
    // Placeholders lead, so that a new node can use any of them.
    const bool leads = node.kind() == NodeKind::kPlaceholder;
    const NodeId id = graph_.Insert(node, operands, results, leads ? first_of_body_ : NodeId());
    if (!leads && !first_of_body_) first_of_body_ = id;
    return {graph_.result(id), graph_.num_results(id), node.returns_tuple};
  }

  // A tuple that is passed whole becomes a tuple of its results, which takes a new `syntax`.
  Values ResolveOperands(const NodeRecord& record, const Syntax*& syntax) {
    absl::InlinedVector<Referent, 4> places;
    for (const std::string_view name : record.operands)
      budget_.Spend(places.emplace_back(Resolve(record, name)).count);
    Values operands;
    for (Referent& place : places) {
      const ValueId first = std::exchange(place.first, {static_cast<uint32_t>(operands.size())});
      for (uint32_t i = 0; i < place.count; ++i) operands.push_back({first.index + i});
    }
    if (std::ranges::any_of(places, &Referent::is_tuple))
      syntax = pool_.Intern(Spread(*syntax, places));
    return operands;
  }

  static Syntax Spread(Syntax syntax, absl::Span<const Referent> places) {
    const auto spread = [&](Ref ref) -> Arg {
      const Referent& place = places[ref.index];
      Compound tuple{Compound::Kind::kTuple};
      for (uint32_t i = 0; i < place.count; ++i)
        tuple.items.emplace_back(Ref{place.first.index + i});
      return place.is_tuple ? Arg(tuple) : tuple.items.front();
    };
    for (Arg& arg : syntax.args) arg.ReplaceRefs(spread);
    for (auto& [keyword, arg] : syntax.kwargs) arg.ReplaceRefs(spread);
    if (!syntax.effects) return syntax;
    for (auto* list : {&syntax.effects->writes, &syntax.effects->aliases}) {
      for (const uint32_t old : std::exchange(*list, {})) {
        spread({old}).ForEachRef([&](Ref ref) { list->push_back(ref.index); });
      }
    }
    return syntax;
  }

  void Restate(ValueId value, const StatedType& stated) {
    Node& producer = graph_[graph_.producer(value)];
    const Type* type = typer_.Reconcile(stated, &graph_.type(value), producer.mode);
    if (type == &graph_.type(value) || graph_.has_uses(value)) return;
    graph_.set_type(value, type);
    producer.has_recorded_types = true;
  }

  Referent Resolve(const NodeRecord& user, std::string_view name) const {
    const auto found = referents_.find(name);
    if (found == referents_.end()) ExplainMissing(user.label.name, name);
    return found->second;
  }

  [[noreturn]] void ExplainMissing(std::string_view user, std::string_view name) const {
    absl::flat_hash_map<std::string_view, const NodeRecord*> all;
    for (const NodeRecord& node : record_.nodes) all.emplace(node.label.name, &node);
    if (!all.contains(name)) Fail("unknown name: there is no node '{}'", name);
    // Searches from the operand back to its user.
    absl::flat_hash_map<std::string_view, std::string_view> used_by = {{name, user}};
    for (std::vector<std::string_view> open = {name}; !open.empty() && !used_by.contains(user);) {
      const std::string_view current = open.back();
      open.pop_back();
      for (const std::string_view next : all.at(current)->operands) {
        if (all.contains(next) && used_by.emplace(next, current).second) open.push_back(next);
      }
    }
    if (!used_by.contains(user)) {
      Fail("it uses '{}', which is defined later; list nodes in execution order", name);
    }
    constexpr size_t kShown = 10;
    std::vector<std::string_view> cycle = {user};
    do {
      cycle.push_back(cycle.size() < kShown ? used_by.at(cycle.back()) : "...");
    } while (cycle.back() != user && cycle.size() <= kShown);
    Fail("it is part of a cycle: {}", fmt::join(cycle, " -> "));
  }

  const GraphRecord& record_;
  Module& module_;
  Pool& pool_;
  RecordTyper typer_;
  ValueBudget& budget_;
  Graph& graph_;
  absl::flat_hash_map<std::string_view, Referent> referents_;
  AmbientMode ambient_;
  NodeId first_of_body_;
};

void LinkPair(const ModuleRecord& record, Module& module, Typer& typer, ValueBudget& budget) {
  Backward& pair = module.backward.emplace();
  const auto in = [](const char* part) { return [part] { return part; }; };
  const Linker forward =
      At(in("forward"), [&] { return Linker(record.graph, module, typer, budget, module.graph); });
  const Linker backward = At(
      in("backward"), [&] { return Linker(*record.backward, module, typer, budget, pair.graph); });

  Values returned;
  std::ranges::copy(module.graph.operands(module.graph.last()), std::back_inserter(returned));
  At(in("saved"), [&] {
    for (const auto& [from, to] : record.saved) {
      returned.push_back(forward.FindValue(from));
      pair.saved.push_back(backward.FindPlaceholder(to));
    }
  });
  module.graph.SetOperands(module.graph.last(), returned);
  At(in("tangents"), [&] {
    for (const std::optional<std::string>& name : record.tangents) {
      pair.tangents.push_back(name ? backward.FindPlaceholder(*name) : NodeId());
    }
  });
}

}  // namespace

void Link(const ModuleRecord& record, const OpTable& ops, Module& module) {
  Typer typer(ops, *module.pool);
  ValueBudget budget(record);
  CheckLocations(module.origins, module.locations.size());
  module.origins.input.begin = module.origins.size();
  if (record.backward) {
    LinkPair(record, module, typer, budget);
  } else {
    const Linker linked(record.graph, module, typer, budget, module.graph);
  }
  module.origins.input.end = module.origins.size();
  NameNewNodes(module);  // The results of a tuple that is used whole.
  Verify(module, typer);
}

}  // namespace graphopt
