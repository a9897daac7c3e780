#include "passes/batch/batch.h"

#include <algorithm>
#include <array>
#include <map>

#include "passes/batch/agenda.h"
#include "passes/batch/refusals.h"
#include "passes/layout/layout.h"

namespace graphopt {
namespace {

struct Selection {
  std::string_view name;
  std::string_view what;
  Family family;
  Numerics numerics;
};

constexpr auto kSelections = std::to_array<Selection>({
    {"batch_linear", "linears, on one input or on several", Family::kLinear,
     Numerics::kReassociating},
    {"batch_matmul", "matrix products", Family::kMatmul, Numerics::kReassociating},
    {"batch_layer_norm", "layer norms", Family::kLayerNorm, Numerics::kReassociating},
    {"batch_dropout", "dropouts", Family::kDropout, Numerics::kResampling},
    {"batch_detach", "detaches", Family::kDetach, Numerics::kBitExact},
    {"batch_pointwise", "pointwise ops and casts", Family::kPointwise, Numerics::kReassociating},
    {"batch_reduction", "reductions and softmaxes", Family::kReduction, Numerics::kReassociating},
    {"batch_view", "views of a batched op's results", Family::kView, Numerics::kBitExact},
    {"batch_custom", "calls of plugins' ops", Family::kCustom, Numerics::kReassociating},
});

// Merged parts cost a few views each, so a join that has many is better made whole.
constexpr size_t kOperandsPerPart = 4;

class GroupOperands final : public Siblings {
 public:
  GroupOperands(const Invocation& first, const Group& group, Rewriter& rewriter, Layout& layout)
      : Siblings(first), members_(group.members), rewriter_(rewriter), layout_(layout) {}

  int64_t count() const override { return static_cast<int64_t>(members_.size()); }

  bool shared(std::string_view name) const override {
    if (!(*this)[name].is<Ref>()) return true;
    const std::vector<ValueId> values = Operands(name);
    return std::ranges::adjacent_find(values, std::not_equal_to()) == values.end();
  }

  Arg Stacked(std::string_view name) const override { return Joined(name, Join::kStack, 0); }
  Arg Concatenated(std::string_view name, int axis) const override {
    return Joined(name, Join::kCat, axis);
  }

 private:
  std::vector<ValueId> Operands(std::string_view name) const {
    const Graph& graph = rewriter_.graph();
    const Ref ref = graph[members_.front()].call->args[op().schema.Find(name)].get<Ref>();
    std::vector<ValueId> values;
    values.reserve(members_.size());
    for (const NodeId id : members_)
      values.push_back(rewriter_.Current(graph.operand(id, ref.index)));
    return values;
  }

  Arg Joined(std::string_view name, Join join, int axis) const {
    const std::vector<ValueId> values = Operands(name);
    std::vector<Layout::Part> parts = layout_.Merge(values, join, axis, members_.back());
    if (parts.size() > 1 + values.size() / kOperandsPerPart) parts = {{0, values.size()}};
    return layout_.Emit(parts, values, join, axis);
  }

  const std::vector<NodeId>& members_;
  Rewriter& rewriter_;
  Layout& layout_;
};

class Engine {
 public:
  Engine(PassContext& context, Unit& unit)
      : context_(context),
        unit_(unit),
        graph_(unit.graph),
        rewriter_(context, unit),
        layout_(rewriter_) {
    for (const Pass* pass : context.selections()) {
      selected_[std::ranges::find(kSelections, pass->name, &Selection::name)->family] = pass;
    }
  }

  void Run() {
    Signatures signatures =
        FindSignatures(context_, unit_, [this](const Op& op) { return SelectionOf(op); });
    if (signatures.counts.size() == 1) return;
    const Dependences dependences(graph_, unit_.facts.storage(), [&](NodeId id) {
      return signatures.of[id] != Signatures::kNone;
    });
    const Agenda agenda = FindGroups(graph_, dependences, signatures);
    for (auto& [id, refusal] :
         ExplainLoners(context_, unit_, dependences, signatures, agenda.loners)) {
      Refuse(id, std::move(refusal));
    }
    const std::vector<const Group*> chosen = Choose(agenda.groups);
    if (!chosen.empty()) Apply(chosen, dependences);
  }

 private:
  const Pass* SelectionOf(const Op& op) const {
    const auto found = selected_.find(op.family);
    return op.batch_rule && found != selected_.end() ? found->second : nullptr;
  }
  const Pass& SelectionOf(NodeId id) const { return *SelectionOf(*graph_[id].call->op); }

  void Refuse(NodeId id, Outcome outcome) {
    context_.Report(SelectionOf(id), graph_[id].label, std::move(outcome));
  }

  void Refuse(const Group& group, const Outcome& reason, bool would_pay) {
    const NodeId first = group.members.front();
    const size_t others = group.members.size() - 1;
    Outcome refusal = NotBatched(reason.code, others, reason.message);
    if (would_pay) refusal.gain = GainOfBatching(context_, graph_, first, others);
    Refuse(first, ForSiblings(std::move(refusal), graph_, group.members));
  }

  // Stages one call for the group, and hands each member its slice.
  Outcome StageGroup(const Group& group) {
    const NodeId first = group.members.front();
    const Op& op = *graph_[first].call->op;
    rewriter_.InsertBefore(group.members.back(), first);
    const Args args = rewriter_.ArgumentsOf(first);
    const Invocation call(op, args, rewriter_, graph_[first].mode);
    const Arg batched = op.batch_rule(rewriter_, GroupOperands(call, group, rewriter_, layout_));
    const Arg slices = rewriter_.Emit("unbind.int", {batched, 0});
    for (size_t i = 0; i < group.members.size(); ++i) {
      rewriter_.ReplaceWithShared(graph_.result(group.members[i]), slices.items().at(i));
      rewriter_.Remove(group.members[i]);
    }
    rewriter_.ReplacesSlices();
    const std::string message = fmt::format("{} calls of {} as one", group.members.size(), op.name);
    return ForSiblings(Applied("siblings", message), graph_, group.members);
  }

  // Stages each chain whole, to price it after its inner stacks and unbinds have cancelled.
  std::vector<const Group*> Choose(const std::vector<Group>& groups) {
    std::map<size_t, std::vector<const Group*>> chains;
    for (const Group& group : groups) chains[group.chain].push_back(&group);
    std::vector<const Group*> chosen;
    for (auto& [name, chain] : chains) {
      std::erase_if(chain, [&](const Group* group) {
        const Rewriter::Checkpoint before = rewriter_.checkpoint();
        const Outcome outcome = Rewriter::Attempt([&] { return StageGroup(*group); });
        if (outcome.applied) return false;
        rewriter_.RollBack(before);
        Refuse(*group, outcome, /*would_pay=*/true);
        return true;
      });
      if (const std::optional<Outcome> refusal = rewriter_.RefuseIfUnprofitable()) {
        for (const Group* group : chain) Refuse(*group, *refusal, /*would_pay=*/false);
      } else {
        chosen.insert(chosen.end(), chain.begin(), chain.end());
      }
      rewriter_.Discard();
    }
    return chosen;
  }

  // Groups were found as if dropouts were free to move, so even those not batched may swap masks.
  void NoteReorderedDraws(const std::vector<NodeId>& order) {
    const auto dropout = selected_.find(Family::kDropout);
    if (dropout == selected_.end()) return;
    NodeId last;
    for (const NodeId id : order) {
      if (!EffectsOf(graph_, id).random) continue;
      if (last && graph_.Precedes(id, last)) {
        context_.module().numerics =
            std::max(context_.module().numerics, dropout->second->numerics);
        return;
      }
      last = id;
    }
  }

  // Once its members are adjacent, each group is a local rewrite.
  void Apply(const std::vector<const Group*>& groups, const Dependences& dependences) {
    std::vector<absl::Span<const NodeId>> members;
    SideTable<NodeId, const Group*> ending_at;
    for (const Group* group : groups) {
      members.emplace_back(group->members);
      ending_at[group->members.back()] = group;
    }
    const std::vector<NodeId> order = dependences.OrderWithAdjacent(members);
    NoteReorderedDraws(order);
    rewriter_.Reorder(order);
    rewriter_.Sweep([&](NodeId id) {
      const Group* group = ending_at[id];
      const auto is_erased = [this](NodeId member) { return graph_.is_erased(member); };
      if (group == nullptr || std::ranges::any_of(group->members, is_erased)) return;
      const NodeId first = group->members.front();
      rewriter_.Try(SelectionOf(first), first, [&] { return StageGroup(*group); });
    });
  }

  PassContext& context_;
  Unit& unit_;
  const Graph& graph_;
  Rewriter rewriter_;
  Layout layout_;
  std::map<Family, const Pass*> selected_;
};

}  // namespace

std::vector<Pass> MakeBatchPasses() {
  std::vector<Pass> passes;
  passes.reserve(kSelections.size());
  for (const Selection& selection : kSelections) {
    passes.push_back({.name = std::string(selection.name),
                      .summary = fmt::format("Batches sibling {}", selection.what),
                      .stages = {Stage::kPreGrad},
                      .numerics = selection.numerics,
                      .run =
                          [](PassContext& context) {
                            for (Unit& unit : context.units()) Engine(context, unit).Run();
                          },
                      .needs_normal_form = true,
                      .engine = "batch"});
  }
  return passes;
}

}  // namespace graphopt
