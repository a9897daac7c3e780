// Saves the fewest bytes from which the backward can get its values with views and pointwise ops.
//
//   before:  forward saves a, b = silu(a) and c = permute(a)     after:  forward saves a
//            backward reads them                                         backward recomputes b and
//            c
//
// It is a minimum cut through the forward's cheap calls. Among equal cuts it takes the one that
// recomputes least.
//
// Legal:    nothing that is saved instead is written later. No input or result is saved that was
//           not saved before, since the caller may write to it before the backward.
// Pays:     in memory, and costs the calls that it repeats.
// Numerics: bit-exact.
#include <algorithm>

#include "analysis/liveness.h"
#include "passes/memory/min_cut.h"
#include "rewrite/pair_editor.h"
#include "rewrite/rewriter.h"

namespace graphopt {
namespace {

class Recomputer {
 public:
  explicit Recomputer(PassContext& context)
      : editor_(context),
        graph_(context.module().graph),
        storage_(editor_.forward().facts().storage()),
        liveness_(graph_),
        min_bytes_(context.ignores_cost() ? 0 : context.option<double>("size_in_mb") * kMegabyte) {}

  void Run() {
    FindNeeds();
    Cut();
    CountReaders();
    // A value is made once, before the first of its readers.
    std::vector<std::pair<NodeId, Link>> needs;
    for (const Link& link : needs_) needs.emplace_back(editor_.FirstUser({link.received}), link);
    std::ranges::stable_sort(needs, [&](const auto& a, const auto& b) {
      return editor_.backward().graph().Precedes(a.first, b.first);
    });
    for (const auto& [anchor, link] : needs) Supply(link, anchor);
    editor_.Finish();
  }

 private:
  struct Facts {
    uint32_t making = 0, having = 0;  // Its vertices. The edge between them is its saving.
    bool is_recomputed = false;
    int readers = 0;
    ValueId received, in_backward;
  };

  void FindNeeds() {
    const std::vector<Link> links = editor_.Links();
    const size_t results = graph_.num_operands(graph_.last()) - links.size();
    for (const ValueId result : graph_.operands(graph_.last()) | std::views::take(results))
      result_bases_.insert(liveness_.BaseOf(result));
    for (const Link& link : links) {
      saved_bases_.insert(liveness_.BaseOf(link.sent));
      if (editor_.MayChange(link)) frozen_storages_.insert(storage_.Root(link.sent));
    }
    for (const Link& link : links) {
      if (IsFrozen(link.sent) || !editor_.backward().graph().has_uses(link.received)) continue;
      needs_.push_back(link);
      if (!facts_[link.sent].received) facts_[link.sent].received = link.received;
    }
  }

  bool IsFrozen(ValueId value) {
    return !graph_.type(value).is_tensor() || storage_.IsWritten(value) ||
           frozen_storages_.contains(storage_.Root(value));
  }

  bool IsView(ValueId value) const {
    return static_cast<bool>(ViewedOperand(graph_, graph_.producer(value)));
  }

  bool CanRecompute(ValueId value) {
    const NodeId id = graph_.producer(value);
    const Node& node = graph_[id];
    if (node.call == nullptr || node.has_recorded_types || node.mode.autocast ||
        !IsRemovable(graph_, id))
      return false;
    const ValueId received = facts_[value].received;
    if (received && editor_.IsOnlySourceOfSymbol(received)) return false;
    const Op& op = *node.call->op;
    const bool only_moves =
        op.is_no_op && !op.lowering && graph_.num_operands(id) == 1;  // Such as a clone.
    const bool is_cheap =
        op.is(Trait::kPointwise) || only_moves || IsView(value) || graph_.num_operands(id) == 0;
    return is_cheap && graph_.type(value).bytes() >= min_bytes_ &&
           std::ranges::none_of(graph_.operands(id),
                                [&](ValueId operand) { return IsFrozen(operand); });
  }

  int64_t PriceOfSaving(ValueId value, bool can_recompute) {
    if (can_recompute && IsView(value))
      return FlowNetwork::kUnlimited;  // It would keep all of its base.
    const ValueId base = liveness_.BaseOf(value);
    if (graph_[graph_.producer(base)].is_call() && !result_bases_.contains(base))
      return static_cast<int64_t>(std::min(graph_.type(value).bytes(), 0x1p48));
    return saved_bases_.contains(base) ? 0 : FlowNetwork::kUnlimited;
  }

  void Cut() {
    FlowNetwork network;
    std::vector<ValueId> values;
    const auto having = [&](ValueId value) {
      if (facts_[value].having == 0) {
        facts_[value].making = network.AddVertex();
        facts_[value].having = network.AddVertex();
        values.push_back(value);
      }
      return facts_[value].having;
    };
    for (const Link& link : needs_) network.AddEdge(having(link.sent), FlowNetwork::kSink);
    for (size_t i = 0; i < values.size(); ++i) {
      const ValueId value = values[i];
      const bool can_recompute = CanRecompute(value);
      const uint32_t making = facts_[value].making;
      network.AddEdge(making, having(value), PriceOfSaving(value, can_recompute));
      if (!can_recompute) {
        network.AddEdge(FlowNetwork::kSource, making);
        continue;
      }
      for (const ValueId operand : graph_.operands(graph_.producer(value)))
        network.AddEdge(having(operand), making);
    }
    const std::vector<bool> is_in_backward = std::move(network).Cut();
    for (const ValueId value : values)
      facts_[value].is_recomputed = is_in_backward[facts_[value].making];
  }

  void CountReaders() {
    std::vector<ValueId> open;
    std::ranges::transform(needs_, std::back_inserter(open), &Link::sent);
    while (!open.empty()) {
      const ValueId value = open.back();
      open.pop_back();
      if (facts_[value].readers++ > 0 || !facts_[value].is_recomputed) continue;
      std::ranges::copy(graph_.operands(graph_.producer(value)), std::back_inserter(open));
    }
    // Saving a view comes to the same as saving its base, if nothing else reads that.
    for (const Link& link : needs_) {
      ValueId base = link.sent;
      while (facts_[base].is_recomputed && IsView(base)) {
        base = ViewedOperand(graph_, graph_.producer(base));
        if (facts_[base].readers > 1) break;
      }
      if (facts_[base].readers == 1 && !facts_[base].is_recomputed)
        facts_[link.sent].is_recomputed = false;
    }
  }

  ValueId InBackward(ValueId value) {
    const Facts& facts = facts_[value];
    return facts.is_recomputed || !facts.received ? facts.in_backward : facts.received;
  }

  // Stages `wanted` and whatever it is made from, and lists all that in `made`.
  void Recompute(ValueId wanted, std::vector<ValueId>& made) {
    const auto define = [&](ValueId value, const Arg& in_backward) {
      facts_[value].in_backward = ToValue(in_backward);
      editor_.backward().Keep(ToValue(in_backward));
      made.push_back(value);
    };
    for (std::vector<ValueId> open = {wanted}; !open.empty();) {
      const ValueId value = open.back();
      const NodeId id = graph_.producer(value);
      const size_t depth = open.size();
      if (InBackward(value)) {
        open.pop_back();
      } else if (!facts_[value].is_recomputed) {
        define(value, editor_.Save(ToArg(value)));
      } else {
        std::ranges::copy_if(graph_.operands(id), std::back_inserter(open),
                             [&](ValueId operand) { return !InBackward(operand); });
        if (open.size() > depth) continue;
        Args args = graph_[id].call->args;
        for (Arg& arg : args)
          arg.ReplaceRefs(
              [&](Ref ref) { return ToArg(InBackward(graph_.operand(id, ref.index))); });
        uint32_t index = 0;
        editor_.backward()
            .Emit(*graph_[id].call->op, std::move(args))
            .ForEachLeaf([&](const Arg& result) {
              if (index == 0)
                editor_.backward().CreditAlone(ToValue(result), graph_[id].label.origin);
              if (const ValueId each = graph_.result(id, index++); facts_[each].is_recomputed)
                define(each, result);
            });
      }
    }
  }

  void Supply(const Link& link, NodeId anchor) {
    if (InBackward(link.sent) == link.received) return;
    std::vector<ValueId> made;
    const bool applied = editor_.Try(link.sent, [&] {
      editor_.backward().InsertBefore(anchor);
      Recompute(link.sent, made);
      editor_.backward().ReplaceWithFresh(link.received, ToArg(InBackward(link.sent)));
      if (!facts_[link.sent].is_recomputed) return Applied("duplicate", "it is saved once");
      return Applied("recompute", fmt::format("the backward makes this {} again",
                                              ToString(graph_.type(link.sent))));
    });
    if (applied) return;
    for (const ValueId value : made) facts_[value].in_backward = {};
  }

  PairEditor editor_;
  const Graph& graph_;
  Storage& storage_;
  Liveness liveness_;
  double min_bytes_;
  std::vector<Link> needs_;
  absl::flat_hash_set<ValueId> saved_bases_, result_bases_, frozen_storages_;
  SideTable<ValueId, Facts> facts_;
};

}  // namespace

Pass MakeRecomputeSaved() {
  return {.name = "recompute_saved",
          .summary =
              "Saves each value once, and repeats views and pointwise ops where that saves bytes",
          .stages = {Stage::kPostGrad},
          .options = {{"size_in_mb", 0.0, "Smaller tensors are not made again"}},
          .run =
              [](PassContext& context) {
                if (context.module().backward) Recomputer(context).Run();
              },
          .kind = Pass::Kind::kStoringSavedValues};
}

}  // namespace graphopt
