#include "passes/batch/batch.h"

#include <algorithm>
#include <array>
#include <map>

#include "passes/batch/agenda.h"
#include "passes/batch/choice.h"
#include "passes/batch/memory.h"
#include "passes/batch/operands.h"
#include "passes/batch/refusals.h"
#include "passes/batch/restrictions.h"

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
    {"batch_matmul", "matmuls", Family::kMatmul, Numerics::kReassociating},
    {"batch_layer_norm", "layer norms and RMS norms", Family::kLayerNorm, Numerics::kReassociating},
    {"batch_detach", "detaches", Family::kDetach, Numerics::kBitExact},
    {"batch_pointwise", "pointwise ops and casts", Family::kPointwise, Numerics::kReassociating},
    {"batch_reduction", "reductions and softmaxes", Family::kReduction, Numerics::kReassociating},
    {"batch_view", "views of a batched op's results", Family::kView, Numerics::kBitExact},
    {"batch_embedding", "embeddings and embedding bags", Family::kEmbedding,
     Numerics::kReassociating},
    {"batch_per_channel", "batch norms, group norms and PReLUs", Family::kPerChannel,
     Numerics::kReassociating},
    {"batch_convolution", "convolutions", Family::kConvolution, Numerics::kReassociating},
    {"batch_attention", "attentions", Family::kAttention, Numerics::kReassociating},
    {"batch_write", "writes to separate buffers", Family::kWrite, Numerics::kBitExact},
    {"batch_custom", "calls of plugins' ops", Family::kCustom, Numerics::kReassociating},
});

// Those that do the work of a pass of Optimus's.
bool HasRestrictions(Family family) {
  constexpr std::array kFamilies = {Family::kLinear, Family::kMatmul, Family::kLayerNorm,
                                    Family::kDetach, Family::kPointwise};
  return std::ranges::count(kFamilies, family) > 0;
}

class Engine {
 public:
  Engine(PassContext& context, Unit& unit, Round round)
      : context_(context),
        round_(round),
        unit_(unit),
        graph_(unit.graph),
        rewriter_(context, unit),
        layout_(rewriter_) {
    for (const Pass* pass : context.selections()) {
      selected_[std::ranges::find(kSelections, pass->name, &Selection::name)->family] = pass;
      restrictions_.try_emplace(pass, context, *pass);
    }
  }

  void Run() {
    if (context_.is_spent()) return;
    Signatures signatures =
        FindSignatures(context_, unit_, round_, [this](const Op& op) { return SelectionOf(op); });
    if (signatures.counts.size() == 1) return;
    const Dependences dependences(graph_, unit_.facts.storage());
    const Agenda agenda = FindGroups(graph_, dependences, signatures);
    if (round_ == Round::kEven) {
      for (auto& [id, refusal] :
           ExplainSingletons(context_, unit_, dependences, signatures, agenda.singletons))
        Refuse(id, std::move(refusal));
    }
    std::vector<Choice> choices = Choose(agenda.groups);
    if (context_.module().stage == Stage::kPostGrad) BoundMemory(choices, dependences);
    if (!choices.empty()) Apply(choices, dependences);
  }

 private:
  const Pass* SelectionOf(const Op& op) const {
    if (op.family == Family::kWrite && context_.backend().behaviour.needs_separate_writes &&
        context_.module().stage == Stage::kPostGrad)
      return nullptr;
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

  const Restrictions& RestrictionsOf(const Group& group) const {
    return restrictions_.at(&SelectionOf(group.members.front()));
  }

  // Splits a group that has more siblings than the user allows.
  std::vector<Group> InParts(const Group& group) const {
    const size_t size = group.members.size(), limit = RestrictionsOf(group).max_siblings;
    if (limit == 0 || size <= limit) return {group};
    std::vector<Group> parts;
    for (size_t start = 0; limit > 1 && start + 1 < size; start += limit) {
      const auto members = absl::MakeSpan(group.members).subspan(start, limit);
      parts.push_back({{members.begin(), members.end()}, group.chain});
    }
    return parts;
  }

  // Stages one call for the group, and hands each member its slice.
  Outcome StageGroup(const Group& group) {
    const NodeId first = group.members.front();
    const Op& op = *graph_[first].call->op;
    if (const size_t least = RestrictionsOf(group).min_siblings; group.members.size() < least)
      return Missed(kExcluded, "the option min_siblings is {}", least);
    rewriter_.InsertBefore(group.members.back(), first);
    const Args args = rewriter_.ArgumentsOf(first);
    const Invocation call(op, args, rewriter_, graph_[first].mode);
    const BatchRule& rule = round_ == Round::kWide ? op.wide_rule : op.batch_rule;
    Arg slices = rule(rewriter_, GroupOperands(call, group.members, rewriter_, layout_));
    if (slices.is<Ref>()) slices = rewriter_.Emit("unbind.int", {slices, 0});
    for (size_t i = 0; i < group.members.size(); ++i) {
      const NodeId member = group.members[i];
      if (op.family == Family::kWrite) {
        rewriter_.ReplaceNode(member, slices.items().at(i));
        continue;
      }
      rewriter_.Replace(graph_.result(member), slices.items().at(i));
      rewriter_.Remove(member);
    }
    if (op.family != Family::kWrite) rewriter_.ReplacesSlices(group.members.size());
    const std::string message = fmt::format("{} calls of {} as one", group.members.size(), op.name);
    return ForSiblings(Applied("siblings", message), graph_, group.members);
  }

  // A chain goes by its first group that computes, since each tracer spells views its own way.
  Policy Judge(const std::vector<Group>& chain) {
    const auto computes = [this](const Group& group) {
      return !ViewedOperand(graph_, group.members.front());
    };
    const auto found = std::ranges::find_if(chain, computes);
    const Group& first = found != chain.end() ? *found : chain.front();
    return context_.policies().Judge(
        context_.pass().engine, graph_, first.members.front(),
        {first.members.size(), static_cast<size_t>(std::ranges::count_if(chain, computes))});
  }

  std::vector<Choice> Choose(const std::vector<Group>& groups) {
    std::map<size_t, std::vector<Group>> chains;
    for (const Group& group : groups) {
      for (Group& part : InParts(group)) chains[group.chain].push_back(std::move(part));
    }
    SideTable<NodeId, bool> is_settled;
    const auto stage = [&](const Group& group) {
      const Rewriter::Checkpoint before = rewriter_.checkpoint();
      const Outcome outcome = Rewriter::Attempt([&] { return StageGroup(group); });
      if (outcome.applied) return true;
      rewriter_.RollBack(before);
      if (!std::exchange(is_settled[group.members.front()], true))
        Refuse(group, outcome, /*would_pay=*/true);
      return false;
    };
    std::vector<Choice> choices;
    for (const auto& [name, chain] : chains) {
      const Policy policy = Judge(chain);
      if (policy == Policy::kNever) {
        for (const Group& group : chain) Refuse(group, TunedOff(), /*would_pay=*/false);
        continue;
      }
      Choice choice = ChooseGroups(rewriter_, chain, policy, stage);
      for (const Group& group : choice.groups) {
        for (const NodeId member : group.members) is_settled[member] = true;
      }
      std::string reason = choice.whole.ToString();
      if (!choice.groups.empty())
        reason = fmt::format("with it {}, and without it {}", reason, choice.change.ToString());
      if (choice.groups.empty() && choice.whole.pays()) reason += ", too small a gain to rely on";
      for (const Group& group : chain) {
        if (std::ranges::none_of(group.members, [&](NodeId id) { return is_settled[id]; }))
          Refuse(group, Missed(kUnprofitable, "{}", reason), /*would_pay=*/false);
      }
      if (!choice.groups.empty()) choices.push_back(std::move(choice));
    }
    return choices;
  }

  static MemoryBound::Groups MembersOf(absl::Span<const Choice> choices) {
    MemoryBound::Groups members;
    for (const Choice& choice : choices) {
      for (const Group& group : choice.groups) members.emplace_back(group.members);
    }
    return members;
  }

  // Keeps as many chains as fit, the smallest first.
  void BoundMemory(std::vector<Choice>& choices, const Dependences& dependences) {
    if (choices.empty()) return;
    const MemoryBound bound(graph_, dependences);
    const double share = context_.settings().Get<double>("max_memory_growth");
    const double allowance = std::max(0.0, bound.Allowance(share) - unit_.peak_growth);
    const auto growth = [&](size_t count) {
      return bound.Growth(MembersOf(absl::MakeSpan(choices).first(count)));
    };
    const double all = growth(choices.size());
    if (all <= allowance) {
      unit_.peak_growth += all;
      return;
    }
    std::ranges::stable_sort(choices, {},
                             [](const Choice& choice) { return choice.change.added.bytes; });
    const auto counts = std::views::iota(size_t{1}, choices.size());
    const size_t kept = std::ranges::partition_point(
                            counts, [&](size_t count) { return growth(count) <= allowance; }) -
                        counts.begin();
    const Outcome refusal =
        Missed(kNeedsMemory, "the peak of memory would be {:.2f} MB over its bound",
               (all - allowance) / 1e6);
    for (const Choice& choice : absl::MakeSpan(choices).subspan(kept)) {
      for (const Group& group : choice.groups) Refuse(group, refusal, /*would_pay=*/true);
    }
    choices.resize(kept);
    unit_.peak_growth += growth(kept);
  }

  // Once its members are adjacent, each group is a local rewrite.
  void Apply(const std::vector<Choice>& choices, const Dependences& dependences) {
    SideTable<NodeId, const Group*> ending_at;
    for (const Choice& choice : choices) {
      for (const Group& group : choice.groups) ending_at[group.members.back()] = &group;
    }
    rewriter_.Reorder(dependences.OrderWithAdjacent(MembersOf(choices)));
    rewriter_.Sweep([&](NodeId id) {
      const Group* group = ending_at[id];
      const auto is_erased = [this](NodeId member) { return graph_.is_erased(member); };
      if (group == nullptr || std::ranges::any_of(group->members, is_erased)) return;
      const NodeId first = group->members.front();
      rewriter_.Try(SelectionOf(first), first, [&] { return StageGroup(*group); });
    });
  }

  PassContext& context_;
  Round round_;
  Unit& unit_;
  const Graph& graph_;
  Rewriter rewriter_;
  Layout layout_;
  std::map<Family, const Pass*> selected_;
  std::map<const Pass*, Restrictions> restrictions_;
};

void BatchAll(PassContext& context) {
  for (Unit& unit : context.units()) {
    for (const Round round : {Round::kEven, Round::kWide, Round::kWrites}) {
      const uint64_t edits = unit.edits;
      Engine(context, unit, round).Run();
      if (unit.edits > edits) unit.facts.Clear();
    }
  }
}

}  // namespace

std::vector<Pass> MakeBatchPasses() {
  std::vector<Pass> passes;
  passes.reserve(kSelections.size());
  for (const Selection& selection : kSelections) {
    passes.push_back({.name = std::string(selection.name),
                      .summary = fmt::format("Batches sibling {}", selection.what),
                      .numerics = selection.numerics,
                      .options = HasRestrictions(selection.family) ? Restrictions::Declared()
                                                                   : std::vector<Option>(),
                      .reasons = {kNotIndependent, kWritesInPlace},
                      .run = BatchAll,
                      .kind = Pass::Kind::kBatching,
                      .needs_normal_form = true,
                      .engine = "batch"});
  }
  return passes;
}

}  // namespace graphopt
