#include "passes/batch/choice.h"

#include <algorithm>

namespace graphopt {
namespace {

// Overheads are known well, but a larger kernel may be this much slower than its estimate.
constexpr double kDoubt = 0.2;
// These keep the time linear in the chain: how often a trial is priced, and how many nodes all the
// further trials may stage.
constexpr size_t kMaxPrices = 32, kMaxRetrialNodes = 2048;
// A loss under this share of the gain is not worth another trial.
constexpr double kNegligible = 0.03;
// A call holds its operands and its result, and the next call's result follows.
constexpr double kTensorsInCache = 4;
// Smaller tiles have measured slower than no batching.
constexpr size_t kMinTile = 4;

double GainOf(const Trade& trade) {
  return trade.removed.seconds - trade.added.seconds - kDoubt * trade.added.work_seconds;
}

struct Trial {
  std::vector<Group> groups;
  std::vector<double> gains;  // Of the groups up to each.
  size_t best = 0;            // How many are worth keeping.
  Trade best_trade, whole;

  double gain() const { return best == 0 ? 0 : gains[best - 1]; }
  double MarginOf(size_t index) const { return gains[index] - (index == 0 ? 0 : gains[index - 1]); }
};

Trial Price(Rewriter& rewriter, std::vector<Group> groups,
            const std::function<bool(const Group&)>& stage) {
  Trial trial;
  const size_t stride = 1 + groups.size() / kMaxPrices;
  for (size_t i = 0; i < groups.size(); ++i) {
    const bool is_staged = stage(groups[i]);
    if (is_staged) {
      trial.groups.push_back(std::move(groups[i]));
      trial.gains.push_back(trial.gains.empty() ? 0 : trial.gains.back());
    }
    if (trial.groups.empty() || (i + 1 < groups.size() && (!is_staged || i % stride != 0)))
      continue;
    const double best = trial.gain();
    trial.whole = rewriter.Estimate();
    trial.gains.back() = GainOf(trial.whole);
    if (trial.gains.back() <= best) continue;
    trial.best = trial.groups.size();
    trial.best_trade = trial.whole;
  }
  rewriter.Discard();
  return trial;
}

// The runs of groups that lose, worst first, as ranges of indices.
std::vector<std::pair<size_t, size_t>> LosingRuns(const Trial& trial) {
  std::vector<std::pair<size_t, size_t>> runs;
  for (size_t i = 0; i + 1 < trial.groups.size(); ++i) {
    if (trial.MarginOf(i) >= 0) continue;
    if (runs.empty() || runs.back().second != i) runs.emplace_back(i, i);
    ++runs.back().second;
  }
  const auto loss_of = [&](const auto& run) {
    return (run.first == 0 ? 0 : trial.gains[run.first - 1]) - trial.gains[run.second - 1];
  };
  std::erase_if(runs, [&](const auto& run) { return loss_of(run) < kNegligible * trial.gain(); });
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

Choice ChooseGroups(Rewriter& rewriter, std::vector<Group> chain, Ruling ruling,
                    const std::function<bool(const Group&)>& stage) {
  size_t nodes = 0;
  for (const Group& group : chain) nodes += group.members.size();
  Trial best = Price(rewriter, std::move(chain), stage);
  const Trade whole = best.whole;
  if (ruling == Ruling::kAlways) return {std::move(best.groups), whole, whole};

  const auto improves = [&](std::vector<Group> groups) {
    Trial trial = Price(rewriter, std::move(groups), stage);
    const bool is_better = trial.gain() > best.gain();
    if (is_better) best = std::move(trial);
    return is_better;
  };
  std::vector<Group> tiles = InTiles(rewriter.graph(), best.groups, rewriter.context().target());
  // Where the whole already halves the time, overhead is what counts, and tiles add to that.
  if (tiles.size() > best.groups.size() && best.gain() < whole.added.seconds)
    improves(std::move(tiles));
  size_t trials = 1 + kMaxRetrialNodes / nodes;
  for (bool has_improved = true; std::exchange(has_improved, false);) {
    for (const auto& [first, end] : LosingRuns(best)) {
      if (trials == 0) break;
      --trials;
      std::vector<Group> rest = best.groups;
      rest.erase(rest.begin() + static_cast<ptrdiff_t>(first),
                 rest.begin() + static_cast<ptrdiff_t>(end));
      if ((has_improved = improves(std::move(rest)))) break;
    }
  }
  best.groups.resize(best.best);
  return {std::move(best.groups), best.best_trade, whole};
}

}  // namespace graphopt
