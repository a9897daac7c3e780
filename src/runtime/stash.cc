#include "runtime/stash.h"

#include <algorithm>

#include "runtime/simplify.h"

namespace graphopt::tiles {
namespace {

// Summing so many products takes as long as writing a float to the last cache and reading it back.
constexpr int64_t kMinDepth = 24;
// Eager's step peaks at over twice what it saves, so ours stays under half of that peak.
constexpr double kMaxShareOfSaved = 0.6;

struct Candidate {
  int buffer;
  int64_t depth;
};

// The forward's matmuls that the backward would repeat, or the ReLUs that alone read them.
std::vector<Candidate> FindCandidates(Steps steps, size_t forward_steps) {
  std::vector<int64_t> depths(steps.buffers.size());
  std::vector<bool> is_forward(steps.buffers.size());
  for (size_t i = 0; i < forward_steps; ++i) {
    const Step& step = steps.list[i];
    is_forward[step.out.buffer] = true;
    if (step.kind == Step::Kind::kMatmul)
      depths[step.out.buffer] = step.out.count() / steps.buffers[step.out.buffer].count;
  }
  RemoveDeadSteps(steps);
  const std::vector<int> mentions = steps.CountMentions();
  for (const Step& step : steps.list) {
    if (step.Maps(Function::kRelu) && is_forward[step.out.buffer] &&
        mentions[step.in[0].buffer] == 2 && steps.IsWhole(step.in[0]))
      std::swap(depths[step.out.buffer], depths[step.in[0].buffer]);
  }
  std::vector<Candidate> candidates;
  for (int buffer = 0; buffer < std::ssize(depths); ++buffer) {
    if (depths[buffer] >= kMinDepth && mentions[buffer] > 0)
      candidates.push_back({buffer, depths[buffer]});
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::depth);
  return candidates;
}

}  // namespace

Stash::Stash(Steps backward, size_t forward_steps, int64_t saved_elements) {
  const std::vector<Buffer> buffers = backward.buffers;
  const auto add = [&](int buffer, int operand) {
    entries_.push_back({buffer, elements_, operand});
    elements_ += buffers[buffer].count;
  };
  for (size_t i = 0; i < forward_steps; ++i) {
    const Step& step = backward.list[i];
    if (step.kind == Step::Kind::kLoad) add(step.out.buffer, step.slot.index);
  }
  const auto limit = static_cast<int64_t>(kMaxShareOfSaved * static_cast<double>(saved_elements));
  for (const auto [buffer, depth] : FindCandidates(std::move(backward), forward_steps)) {
    if (elements_ + buffers[buffer].count <= limit) add(buffer, -1);
  }
}

void Stash::AddToForward(Steps& steps) const {
  for (const Entry& entry : entries_) steps.buffers[entry.buffer].stashed_at = entry.place;
  steps.stashed_elements = elements_;
}

void Stash::AddToBackward(Steps& steps) const {
  AddToForward(steps);
  std::erase_if(steps.list, [&](const Step& step) { return steps.IsStashed(step.out); });
}

std::optional<int64_t> Stash::PlaceOf(int operand) const {
  const auto found = std::ranges::find(entries_, operand, &Entry::operand);
  return found != entries_.end() ? std::optional(found->place) : std::nullopt;
}

}  // namespace graphopt::tiles
