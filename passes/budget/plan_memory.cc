// Fits a training step into `memory_budget`, as fast as the cost model knows how.
//
// Wide chains run in chunks of rows (chunks.h). Each value that the backward needs is kept, encoded
// (encodings.h) or recomputed (repetition.h); the backward frees early (hoist.h), and calls write
// over dead operands (in_place.h). timeline.h gives a plan's peak, and descent.h finds the plans.
//
// Legal:    nothing is recomputed from storage that is written, or that the caller may write to.
// Pays:     in memory. It fails if no plan fits.
// Numerics: reassociating, in sums over chunks. FP8 is activation_quantization's doing.
#include <fmt/ranges.h>

#include <algorithm>

#include "passes/budget/early_matmuls.h"
#include "passes/budget/encodings.h"
#include "passes/budget/hoist.h"
#include "passes/budget/in_place.h"
#include "passes/budget/measure.h"
#include "passes/budget/planner.h"
#include "passes/budget/recompute.h"
#include "passes/budget/unused.h"
#include "rewrite/memory_budget.h"

namespace graphopt {
namespace {

constexpr Reason kFitsBudget{"fits-budget",
                             "The plan meets the memory budget with this value kept.",
                             "Nothing is amiss. A lower memory_budget keeps fewer values."};
constexpr Reason kCannotRecompute{
    "cannot-recompute", "The backward could not make the saved value again.",
    "Write out of place, and draw random numbers through dropout. Or put this layer under "
    "activation checkpointing."};

using Kind = Timeline::Event::Kind;

std::string DescribePeak(PassContext& context, const TrainingStep& step, const Timeline& timeline) {
  const int time = timeline.peak_time;
  double kept = 0, gradients = 0, held = 0;
  for (int index = 0; index < step.forward_buffers; ++index) {
    const TrainingStep::Buffer& buffer = step.buffers[index];
    const Timeline::Journey& journey = timeline.journeys[index];
    if (buffer.is_held || journey.carry == Carry::kRecompute || !journey.is_needed()) continue;
    if (journey.last_in_forward < time && time <= journey.last_in_backward)
      kept += journey.carry == Carry::kEncode ? step.codecs[index].bytes : buffer.bytes;
  }
  const TrainingStep::Indices& returned = step.calls.back().reads;
  const absl::flat_hash_set<int> is_returned(returned.begin(), returned.end());
  for (const auto& [kind, subject] : timeline.events | std::views::take(time + 1)) {
    if (kind != Kind::kCall) continue;
    for (const int made : step.calls[subject].makes) {
      if (step.buffers[made].is_held) held += step.buffers[made].bytes;
      if (!step.in_forward(made) && is_returned.contains(made))
        gradients += step.buffers[made].bytes;
    }
  }
  const auto is_call = [](const Timeline::Event& event) {
    return event.kind == Kind::kCall || event.kind == Kind::kRepeat;
  };
  const int call =
      std::find_if(timeline.events.begin() + time, timeline.events.end(), is_call)->subject;
  Unit& unit = context.units()[call < step.forward_calls ? 0 : 1];
  const NodeId node = step.calls[call].node;
  return fmt::format(
      "That peak comes at {}, with {} of gradients, {} of results, {} of kept values and {} of "
      "temporaries and tangents",
      node == unit.graph.last()
          ? "the end of the backward"
          : fmt::format("{} in the {}", Blame(context.module(), unit).Call(node),
                        time < timeline.turn ? "forward" : "backward"),
      SpellBytes(gradients), SpellBytes(held), SpellBytes(kept),
      SpellBytes(std::max(timeline.peak() - gradients - held - kept, 0.0)));
}

void ExplainKept(PassContext& context, const TrainingStep& step, const Timeline& timeline) {
  const Graph& graph = context.module().graph;
  const Blame blame(context.module(), context.units().front());
  for (int index = 0; index < step.forward_buffers; ++index) {
    const TrainingStep::Buffer& buffer = step.buffers[index];
    const Timeline::Journey& journey = timeline.journeys[index];
    if (journey.carry != Carry::kKeep || !journey.is_needed() || buffer.bytes == 0) continue;
    const Repetition& repetition = step.repetitions[buffer.maker];
    const std::string size = SpellBytes(buffer.bytes);
    Outcome outcome;
    if (buffer.is_held) {
      outcome = Missed(kFreesNothing, "kept, since the caller gets its {} anyway", size);
    } else if (buffer.can_repeat) {
      outcome = Missed(kFitsBudget, "kept: its {} fit the budget{}", size,
                       journey.must_be_exact ? ", and other values are recomputed from it" : "");
    } else {
      outcome = Missed(kCannotRecompute, "kept, with its {}: {} {}", size,
                       blame.Call(graph.producer(buffer.value)),
                       buffer.is_written              ? "gives a result that is written"
                       : !repetition.obstacle.empty() ? repetition.obstacle
                       : graph.result_index(buffer.value) >= repetition.results
                           ? "would not give this result again"
                           : "reads a tensor that is written, or that the caller may write to");
    }
    context.Report(context.pass(), graph.label(buffer.value), std::move(outcome));
  }
}

void WarnOfUnknownSizes(PassContext& context) {
  for (Unit& unit : context.units() | std::views::take(2)) {
    const Graph& graph = unit.graph;
    const auto is_unknown = [&](ValueId value) {
      return graph.type(value).kind == Type::Kind::kUnknown && graph.has_uses(value);
    };
    for (const NodeId id : graph.nodes()) {
      if (!graph[id].is_call() || std::ranges::none_of(graph.results(id), is_unknown)) continue;
      return context.WarnOfUnmetRequest(
          fmt::format("memory_budget may be exceeded: it leaves out values of unknown size, such "
                      "as the result of {}",
                      Blame(context.module(), unit).Call(id)));
    }
  }
}

void PlanMemory(PassContext& context) {
  const auto& text = context.settings().Get<std::string>("memory_budget");
  const MemoryBudget budget = MemoryBudget::Parse(text);
  if (budget.kind == MemoryBudget::Kind::kNone) return;
  if (!context.module().backward) {
    if (context.backend().host.is_torch_compile) return;  // It brings the backward later, if any.
    return context.Warn("memory_budget is for a training step, and this graph has no backward");
  }

  if (context.settings().Get<bool>("legalize_ops"))
    Fail("memory_budget cannot go with legalize, whose expansions would change the peak");

  WarnOfUnknownSizes(context);
  const MemoryPlanner planner(context);
  const bool is_part = context.option<bool>("is_part_of_step");
  double bytes = INFINITY;
  if (budget.kind == MemoryBudget::Kind::kBytes) bytes = budget.amount;
  if (budget.kind == MemoryBudget::Kind::kFraction && !is_part)
    bytes = budget.amount * planner.unplanned_peak();
  const auto& choices = planner.choices();
  const auto fitting =
      std::ranges::find_if(choices, [&](const auto& each) { return each.peak <= bytes; });
  const bool takes_least =
      budget.kind == MemoryBudget::Kind::kLeast || is_part || fitting == choices.end();
  const MemoryPlanner::Choice& choice = takes_least ? choices.back() : *fitting;

  TrainingStep step = PrepareStep(context, choice.chunk_limit);
  if (context.is_spent()) return;
  HoistFreeingCalls(step);
  const Timeline timeline(step, choice.plan());
  const double share = std::ceil(100 * choice.peak / planner.unplanned_peak()) / 100;
  // The backends add up the parts of a step, and so can tell the least for the whole.
  const bool is_summed = is_part && context.backend().host.is_torch_compile;
  // The weights' gradients are a larger share of a small batch, which still needs fewer bytes.
  const bool has_fitted =
      budget.kind == MemoryBudget::Kind::kFraction && context.option<bool>("follows_larger_batch");
  if (choice.peak > bytes && !is_summed && !has_fitted) {
    Fail("memory_budget {} cannot be met: the least that can is {}, or {} of the unplanned {}. {}",
         text, SpellBytes(choice.peak), share, SpellBytes(planner.unplanned_peak()),
         DescribePeak(context, step, timeline));
  }
  const Graph& graph = context.module().graph;
  context.Report(
      context.pass(), graph[graph.last()].label,
      Missed(kFitsBudget, "the step peaks at {} in place of {}, in {:.2f} of the time. {}",
             SpellBytes(choice.peak), SpellBytes(planner.unplanned_peak()),
             choice.seconds / planner.unplanned_seconds(), DescribePeak(context, step, timeline)));
  ExplainKept(context, step, timeline);
  Recompute(context, step, timeline);
  RemoveUnused(context);
  Encode(context, step, timeline);
  RemoveUnused(context);
  step.is_fused ? KeepMatmulsEarly(context) : RunInPlace(context);
}

}  // namespace

Pass MakePlanMemory() {
  return {
      .name = std::string(kPlanMemory),
      .summary = "Recomputes, packs and chunks until a training step fits memory_budget",
      .numerics = Numerics::kReassociating,
      .options =
          {{"is_part_of_step", false,
            "Other graphs run in the same step, so take the least plan; PyTorch detects it"},
           {"follows_larger_batch", false,
            "A larger batch has met the budget, so a share is never refused; PyTorch detects it"},
           {"must_save", std::string(),
            "The values that are neither recomputed nor chunked; PyTorch lists those that a "
            "selective checkpoint marks MUST_SAVE"}},
      .reasons = {kFitsBudget, kCannotRecompute},
      .run = PlanMemory,
      .kind = Pass::Kind::kStoringSavedValues,
      .is_opt_in = true,
      .enabled_by = "memory_budget",
      .runs_once = true,
      .needs_normal_form = true};
}

}  // namespace graphopt
