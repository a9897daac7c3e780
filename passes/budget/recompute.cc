#include "passes/budget/recompute.h"

#include <algorithm>

#include "rewrite/memory_budget.h"

namespace graphopt {
namespace {

class Recomputer {
 public:
  Recomputer(PassContext& context, TrainingStep& step, const Timeline& timeline)
      : context_(context),
        step_(step),
        timeline_(timeline),
        editor_(context),
        forward_(context.module().graph),
        backward_(context.module().backward->graph),
        repeats_(step.forward_calls),
        received_(step.forward_buffers) {
    for (const Link& link : editor_.Links()) {
      if (const int buffer = step.of_forward[link.sent].buffer; buffer != TrainingStep::kNone)
        received_[buffer].push_back(link);
    }
  }

  void Run() {
    for (int index = 0; index < step_.forward_calls; ++index) {
      const TrainingStep::Call& call = step_.calls[index];
      repeats_[index] = call.recomputation;
      if (timeline_.repeat_times[index] == Timeline::kNever || call.recomputation) continue;
      // If it stops, as at rewrite_limit, what has been done by then stands by itself.
      if (!editor_.Try(SubjectOf(call), [&] { return Repeat(index); })) {
        context_.WarnOfUnmetRequest(
            "memory_budget may be exceeded: only a part of its plan was applied");
        repeats_[index] = {};
        break;
      }
    }
    Reorder();
    editor_.Finish();
  }

 private:
  bool IsRecomputed(int buffer) const {
    return timeline_.journeys[buffer].carry == Carry::kRecompute;
  }
  ValueId SubjectOf(const TrainingStep::Call& call) const {
    const auto is_wanted = [&](int made) {
      return IsRecomputed(made) && timeline_.journeys[made].is_needed();
    };
    return step_.buffers[*std::ranges::find_if(call.makes, is_wanted)].value;
  }

  // Repeats the views that lead to it from its buffer, which is saved if the backward lacks it.
  ValueId InBackward(ValueId wanted) {
    std::vector<NodeId> views;
    for (ValueId value = wanted; !step_.in_backward[value];) {
      if (step_.buffers[step_.of_forward[value].buffer].value == value) {
        step_.in_backward[value] = ToValue(editor_.Save(ToArg(value)));
        break;
      }
      views.push_back(forward_.producer(value));
      value = forward_.operand(views.back(), 0);
    }
    for (const NodeId view : std::views::reverse(views)) {
      const Values results = EmitRepetition(editor_.backward(), view, {},
                                            {step_.in_backward[forward_.operand(view, 0)]});
      for (uint32_t i = 0; i < results.size(); ++i) Define(forward_.result(view, i), results[i]);
    }
    return step_.in_backward[wanted];
  }

  void Define(ValueId value, ValueId again) {
    step_.in_backward[value] = again;
    editor_.backward().Keep(again);
  }

  Outcome Repeat(int index) {
    const TrainingStep::Call& call = step_.calls[index];
    editor_.backward().InsertBefore(backward_.last());
    const Repetition& repetition = step_.repetitions[index];
    Values operands;
    for (const ValueId operand : repetition.operands) operands.push_back(InBackward(operand));
    const Values results = EmitRepetition(editor_.backward(), call.node, repetition, operands);
    repeats_[index] = backward_.producer(results.front());
    double freed = 0;
    for (const int made : call.makes) {
      if (!IsRecomputed(made)) continue;
      const ValueId value = step_.buffers[made].value;
      for (const Link& link : received_[made]) step_.in_backward[link.sent] = {};
      Define(value, results[forward_.result_index(value)]);
      for (const Link& link : received_[made])
        editor_.backward().ReplaceWithFresh(link.received, ToArg(InBackward(link.sent)));
      if (!received_[made].empty()) freed += step_.buffers[made].bytes;
    }
    const double milliseconds = call.seconds * 1e3;
    if (freed == 0) {
      return Applied("repeat", fmt::format("the backward runs it again, in about {:.2g} ms, on the "
                                           "way to a value that is not kept",
                                           milliseconds));
    }
    return Applied("recompute",
                   fmt::format("the backward makes it again, in about {:.2g} ms, which frees {} "
                               "for the budget",
                               milliseconds, SpellBytes(freed)));
  }

  // Views come right before their first readers.
  void Reorder() {
    std::vector<NodeId> order;
    SideTable<NodeId, bool> is_placed;
    const auto place = [&](NodeId wanted) {
      for (std::vector<NodeId> open = {wanted}; !open.empty();) {
        const NodeId id = open.back();
        const size_t depth = open.size();
        for (const ValueId operand : backward_.operands(id)) {
          if (!is_placed[backward_.producer(operand)]) open.push_back(backward_.producer(operand));
        }
        if (open.size() > depth) continue;
        open.pop_back();
        if (!std::exchange(is_placed[id], true)) order.push_back(id);
      }
    };
    std::ranges::for_each(Placeholders(backward_), place);
    for (const auto& [kind, subject] : timeline_.events | std::views::drop(timeline_.turn)) {
      const NodeId id = kind == Timeline::Event::Kind::kCall     ? step_.calls[subject].node
                        : kind == Timeline::Event::Kind::kRepeat ? repeats_[subject]
                                                                 : NodeId();
      if (id && id != backward_.last() && !backward_.is_erased(id)) place(id);
    }
    for (const NodeId id : backward_.nodes()) place(id);
    editor_.backward().Reorder(order);
    ++context_.units()[1].edits;
  }

  PassContext& context_;
  TrainingStep& step_;
  const Timeline& timeline_;
  PairEditor editor_;
  const Graph &forward_, &backward_;
  std::vector<NodeId> repeats_;              // By call.
  std::vector<std::vector<Link>> received_;  // By buffer.
};

}  // namespace

void Recompute(PassContext& context, TrainingStep& step, const Timeline& timeline) {
  Recomputer(context, step, timeline).Run();
}

}  // namespace graphopt
