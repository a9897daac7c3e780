#include "passes/batch/choice.h"

#include <algorithm>

namespace graphopt {
namespace {

// Overheads are known well, but a larger kernel may be this much slower than its estimate.
constexpr double kUncertainty = 0.2;
// These keep the time linear in the chain: how often a candidate is priced, and how many nodes all
// the further candidates may stage.
constexpr size_t kMaxPrices = 32, kMaxRestagedNodes = 2048;
// A loss under this share of the gain is not worth another candidate.
constexpr double kNegligible = 0.03;
// A call holds its operands and its result, and the next call's result follows.
constexpr double kTensorsInCache = 4;
// Smaller tiles have measured slower than no batching.
constexpr size_t kMinTile = 4;

double GainOf(const CostChange& change) {
  return change.removed.seconds - change.added.seconds - kUncertainty * change.added.work_seconds;
}

struct Candidate {
  std::vector<Group> groups;
  std::vector<double> gains;  // Of the groups up to each.
  size_t best = 0;            // How many are worth keeping.
  CostChange best_change, whole;

  double gain() const { return best == 0 ? 0 : gains[best - 1]; }
  double MarginOf(size_t index) const { return gains[index] - (index == 0 ? 0 : gains[index - 1]); }
};

Candidate Price(Rewriter& rewriter, std::vector<Group> groups,
                const std::function<bool(const Group&)>& stage) {
  Candidate candidate;
  const size_t stride = 1 + groups.size() / kMaxPrices;
  for (size_t i = 0; i < groups.size(); ++i) {
    const bool is_staged = stage(groups[i]);
    if (is_staged) {
      candidate.groups.push_back(std::move(groups[i]));
      candidate.gains.push_back(candidate.gains.empty() ? 0 : candidate.gains.back());
    }
    if (candidate.groups.empty() || (i + 1 < groups.size() && (!is_staged || i % stride != 0)))
      continue;
    const double best = candidate.gain();
    candidate.whole = rewriter.Estimate();
    candidate.gains.back() = GainOf(candidate.whole);
    if (candidate.gains.back() <= best) continue;
    candidate.best = candidate.groups.size();
    candidate.best_change = candidate.whole;
  }
  rewriter.Discard();
  return candidate;
}

// The runs of groups that lose, worst first, as ranges of indices.
std::vector<std::pair<size_t, size_t>> LosingRuns(const Candidate& candidate) {
  std::vector<std::pair<size_t, size_t>> runs;
  for (size_t i = 0; i + 1 < candidate.groups.size(); ++i) {
    if (candidate.MarginOf(i) >= 0) continue;
    if (runs.empty() || runs.back().second != i) runs.emplace_back(i, i);
    ++runs.back().second;
  }
  const auto loss_of = [&](const auto& run) {
    return (run.first == 0 ? 0 : candidate.gains[run.first - 1]) - candidate.gains[run.second - 1];
  };
  std::erase_if(runs,
                [&](const auto& run) { return loss_of(run) < kNegligible * candidate.gain(); });
  std::ranges::stable_sort(runs, std::greater(), loss_of);
  return runs;
}

// Members are in the order of their producers, so equal tiles feed each other.
std::vector<Group> InTiles(const Graph& graph, const std::vector<Group>& groups,
                           const Target& target) {
  double largest = 1;
  for (const Group& group : groups)
    largest = std::max(largest, graph.type(graph.result(group.members.front())).bytes());
  const auto limit = static_cast<size_t>(target.cache_bytes / kTensorsInCache / largest);
  std::vector<Group> tiles;
  for (const Group& group : groups) {
    const size_t size = group.members.size(),
                 count = limit < kMinTile ? 0 : (size + limit - 1) / limit;
    for (size_t i = 0; i < count; ++i) {
      const auto first = group.members.begin();
      tiles.push_back({{first + static_cast<ptrdiff_t>(size * i / count),
                        first + static_cast<ptrdiff_t>(size * (i + 1) / count)},
                       group.chain});
      if (tiles.back().members.size() < 2) tiles.pop_back();
    }
  }
  return tiles;
}

}  // namespace

Choice ChooseGroups(Rewriter& rewriter, std::vector<Group> chain, Policy policy,
                    const std::function<bool(const Group&)>& stage) {
  size_t nodes = 0;
  for (const Group& group : chain) nodes += group.members.size();
  Candidate best = Price(rewriter, std::move(chain), stage);
  const CostChange whole = best.whole;
  if (policy == Policy::kAlways) return {std::move(best.groups), whole, whole};

  const auto improves = [&](std::vector<Group> groups) {
    Candidate candidate = Price(rewriter, std::move(groups), stage);
    const bool is_better = candidate.gain() > best.gain();
    if (is_better) best = std::move(candidate);
    return is_better;
  };
  std::vector<Group> tiles = InTiles(rewriter.graph(), best.groups, rewriter.context().target());
  // Where the whole already halves the time, overhead is what counts, and tiles add to that.
  if (tiles.size() > best.groups.size() && best.gain() < whole.added.seconds)
    improves(std::move(tiles));
  size_t attempts = 1 + kMaxRestagedNodes / nodes;
  for (bool has_improved = true; std::exchange(has_improved, false);) {
    for (const auto& [first, end] : LosingRuns(best)) {
      if (attempts == 0) break;
      --attempts;
      std::vector<Group> rest = best.groups;
      rest.erase(rest.begin() + static_cast<ptrdiff_t>(first),
                 rest.begin() + static_cast<ptrdiff_t>(end));
      if ((has_improved = improves(std::move(rest)))) break;
    }
  }
  best.groups.resize(best.best);
  return {std::move(best.groups), best.best_change, whole};
}

}  // namespace graphopt
