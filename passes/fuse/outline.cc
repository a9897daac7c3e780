#include "passes/fuse/outline.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <ranges>

#include "analysis/node_call.h"
#include "formats/names.h"
#include "runtime/view.h"

namespace graphopt {
namespace {

class Outliner {
 public:
  Outliner(Unit& unit, Regions& regions, const Candidate& candidate)
      : graph_(unit.graph),
        storage_(unit.facts.storage()),
        regions_(regions),
        nodes_(candidate.nodes),
        inside_(nodes_.begin(), nodes_.end()),
        body_(outlined_.body.graph),
        pool_(*outlined_.body.pool),
        typer_(OpTable::BuiltIn(), pool_) {}

  Outlined Run() && {
    for (const NodeId id : nodes_) {
      if (!IsView(graph_, id)) Copy(id);
    }
    AddOutput();
    std::ranges::copy_if(nodes_, std::back_inserter(outlined_.replaced),
                         [&](NodeId id) { return inside_.contains(id); });
    outlined_.body.symbols.emplace(RowSymbol().name, RowSymbol());
    NameNewNodes(outlined_.body);
    return std::move(outlined_);
  }

 private:
  using Role =
      std::pair<ValueId, std::optional<int>>;  // A value may be rows here and a weight there.

  // Whether the view is repeated inside, so that the region takes its source. It may be a copy, of
  // something that an unknown op then changes.
  bool Repeats(NodeId id, const Role& role) {
    const RowCall& call = regions_.calls[id];
    return call.call != nullptr && IsView(graph_, id) &&
           storage_.InSameRegion(id, nodes_.front()) &&
           tiles::RowAxis(*call.results[graph_.result_index(role.first)]) == role.second;
  }

  ValueId Find(ValueId value, const Type& row_type) {
    const Role role{value, tiles::RowAxis(row_type)};
    if (const auto found = copies_.find(role); found != copies_.end()) return found->second;
    if (!Repeats(graph_.producer(value), role)) return copies_[role] = AddInput(value, row_type);
    // A chain of views may be too long for recursion.
    std::vector<NodeId> chain = {graph_.producer(value)};
    while (true) {
      const Role source{graph_.operand(chain.back(), 0),
                        tiles::RowAxis(*regions_.calls[chain.back()].operands[0])};
      if (copies_.contains(source) || !Repeats(graph_.producer(source.first), source)) break;
      chain.push_back(graph_.producer(source.first));
    }
    for (const NodeId view : std::views::reverse(chain)) Copy(view);
    return copies_.at(role);
  }

  ValueId AddInput(ValueId value, const Type& row_type) {
    Node input{.syntax = pool_.Intern(Syntax{.kind = NodeKind::kPlaceholder})};
    const Type* type = pool_.Intern(Type::Tensor(row_type.dtype, row_type.shape));
    input.label.name = pool_.Store(
        fmt::format("{}{}", tiles::RowAxis(*type) ? "x" : "w", outlined_.operands.size()));
    outlined_.operands.push_back(value);
    return body_.result(body_.Insert(input, {}, {type}, first_call_));
  }

  void Copy(NodeId id) {
    const RowCall call = regions_.calls[id];
    Values operands;
    for (uint32_t i = 0; i < graph_.num_operands(id); ++i)
      operands.push_back(Find(graph_.operand(id, i), *call.operands[i]));
    const Node node{.call = pool_.Intern(*call.call),
                    .returns_tuple = call.call->op->schema.returns_tuple};
    const Typing& typing = typer_.Infer(node.call, {}, TypesOf(body_, operands));
    if (!typing.undecided.empty()) throw Undecided(typing.undecided);
    const NodeId copy = body_.Insert(node, operands, typing.results);
    if (!first_call_) first_call_ = copy;
    for (uint32_t i = 0; i < call.results.size(); ++i)
      copies_[{graph_.result(id, i), tiles::RowAxis(*call.results[i])}] = body_.result(copy, i);
  }

  // It returns what is read outside. A view that is read there stays, and reads such a result.
  void AddOutput() {
    for (const NodeId id : std::views::reverse(nodes_)) {
      for (const ValueId result : graph_.results(id)) {
        bool is_read_outside = false;
        for (const Graph::UseId use : graph_.uses(result))
          is_read_outside |= !inside_.contains(graph_[use].user);
        if (!is_read_outside) continue;
        IsView(graph_, id) ? void(inside_.erase(id)) : outlined_.results.push_back(result);
      }
    }
    std::ranges::reverse(outlined_.results);
    Values results;
    Args refs;
    for (const ValueId result : outlined_.results) {
      refs.emplace_back(Ref{static_cast<uint32_t>(results.size())});
      results.push_back(Find(
          result, *regions_.calls[graph_.producer(result)].results[graph_.result_index(result)]));
    }
    body_.Insert(
        {.syntax = pool_.Intern(Syntax{.kind = NodeKind::kOutput, .args = {Arg::List(refs)}})},
        results, {});
  }

  const Graph& graph_;
  Storage& storage_;
  Regions& regions_;
  const std::vector<NodeId>& nodes_;
  absl::flat_hash_set<NodeId> inside_;
  Outlined outlined_;
  Graph& body_;
  Pool& pool_;
  Typer typer_;
  NodeId first_call_;
  absl::flat_hash_map<Role, ValueId> copies_;
};

}  // namespace

Outlined Outline(Unit& unit, Regions& regions, const Candidate& candidate) {
  return Outliner(unit, regions, candidate).Run();
}

}  // namespace graphopt
