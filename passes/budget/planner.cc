#include "passes/budget/planner.h"

#include <algorithm>
#include <cmath>

#include "passes/budget/chunks.h"
#include "passes/budget/encodings.h"
#include "passes/budget/hoist.h"

namespace graphopt {
namespace {

// A chunk is then this share of the least peak so far, since a chain holds several at once.
constexpr double kChunkShare = 1.0 / 12;
constexpr int kChunkSizes = 3;
// The last of the peak would cost much time, and is within the error of the estimate.
constexpr double kNegligible = 0.02;

double LeastPeak(const Descent& descent) { return descent.stops().back().peak; }

}  // namespace

// Without a budget, stock kernels get their masks as bits.
Timeline UnplannedTimeline(const TrainingStep& step) {
  Plan plan = step.PresentPlan();
  for (int index = 0; index < step.forward_buffers; ++index) {
    if (step.buffers[index].encodes_exactly() && !step.is_fused) plan[index] = Carry::kEncode;
  }
  return {step, plan, Timeline::Reuse::kNone};
}

TrainingStep PrepareStep(PassContext& context, double chunk_limit) {
  if (std::isfinite(chunk_limit)) RunInChunks(context, chunk_limit);
  TrainingStep step(context);
  OfferEncodings(context, step);
  if (context.option<bool>("is_part_of_step")) {
    // The others may have as many gradients, which are live while this one's saved values wait.
    for (const int gradient : step.calls.back().reads)
      step.elsewhere += step.buffers[gradient].bytes;
  }
  return step;
}

MemoryPlanner::MemoryPlanner(PassContext& context) {
  double limit = INFINITY, least = INFINITY;
  size_t calls = 0;
  for (int round = 0; round <= kChunkSizes; ++round) {
    context.ThrowIfCancelled();
    Module copy = context.module();
    PassContext trial(copy, context.typer().ops(), context.registry(), context.settings(), {});
    trial.SetRunning(context.selections());
    TrainingStep step = PrepareStep(trial, limit);
    if (round == 0) {
      const Timeline unplanned = UnplannedTimeline(step);
      unplanned_peak_ = unplanned.peak();
      unplanned_seconds_ = unplanned.seconds;
    }
    if (std::exchange(calls, step.calls.size()) == step.calls.size()) break;
    HoistFreeingCalls(step);
    least = std::min(least, AddChoices(step, limit, AllowsFp8(context)));
    limit = std::min(limit / 2, least * kChunkShare);
  }
  KeepTheBest();
}

double MemoryPlanner::AddChoices(const TrainingStep& step, double chunk_limit, bool allows_fp8) {
  const size_t first = descents_.size();
  descents_.emplace_back(step, false);
  if (allows_fp8) descents_.emplace_back(step, true);
  for (const Descent& descent : descents_ | std::views::drop(first)) {
    for (const Descent::Stop& stop : descent.stops())
      choices_.push_back({stop.peak, stop.seconds, chunk_limit, &descent, stop});
  }
  return LeastPeak(descents_[first]);
}

void MemoryPlanner::KeepTheBest() {
  std::ranges::stable_sort(choices_, {},
                           [](const Choice& each) { return std::pair(each.seconds, each.peak); });
  const double least = std::ranges::min_element(choices_, {}, &Choice::peak)->peak;
  std::vector<Choice> best;
  for (const Choice& choice : choices_) {
    if (best.empty() || choice.peak < best.back().peak) best.push_back(choice);
    if (choice.peak <= least * (1 + kNegligible)) break;
  }
  choices_ = std::move(best);
  // Where nothing can be gained, the order of a plan may cost a few bytes. A fraction of 1 still
  // fits.
  unplanned_peak_ = std::max(unplanned_peak_, choices_.back().peak);
}

}  // namespace graphopt
