#include "passes/budget/descent.h"

#include <algorithm>
#include <cmath>

#include "passes/budget/timeline.h"

namespace graphopt {
namespace {

// A round frees this share of the peak, so the number of rounds does not grow with the graph.
constexpr double kSharePerRound = 0.015;
// A round of a larger graph misses the cache, so it takes a larger share, up to three times that.
constexpr double kCachedCalls = 20000, kMaxCoarsening = 3;
constexpr int kMaxTrials = 400;
constexpr double kCapGrowth = 1.5;
constexpr size_t kMaxLastResorts = 8;
// A sum over large values frees next to nothing, and to recompute it would call for them all at
// once.
constexpr double kMaxSourceRatio = 4096;

// Where most of what is live is one buffer with several readers, as between residual blocks. If the
// backward comes to need it, recomputing it would pull in all that came before.
void KeepBottlenecks(const TrainingStep& step, Plan& plan) {
  std::vector<int> readers(step.forward_buffers);
  const auto forward = absl::MakeSpan(step.calls).first(step.forward_calls);
  for (const TrainingStep::Call& call : forward) {
    for (const int read : call.reads) ++readers[read];
  }
  double live = 0;
  for (const TrainingStep::Call& call : forward) {
    for (const int read : call.reads) live -= --readers[read] == 0 ? step.buffers[read].bytes : 0;
    for (const int made : call.makes) live += readers[made] > 0 ? step.buffers[made].bytes : 0;
    for (const int made : call.makes) {
      const TrainingStep::Buffer& buffer = step.buffers[made];
      if (readers[made] > 1 && 2 * buffer.bytes > live && buffer.can_keep && !call.recomputation)
        plan[made] = Carry::kKeep;
    }
  }
}

struct Move {
  int buffer;
  Carry carry;
  double gain = 0;     // The bytes that it frees at the peak.
  double seconds = 0;  // That it adds.
  double stretch = 0;  // The bytes that the backward would then make again in one go.
  int time = 0;        // When.
  double largest_source = 0;
  TrainingStep::Indices relies_on;  // Kept buffers, and calls as -1 - index.
};

// Estimates what each move would do to a timeline.
class Judge {
 public:
  Judge(const TrainingStep& step, const Timeline& timeline)
      : step_(step), timeline_(timeline), seen_(step.forward_buffers, TrainingStep::kNone) {}

  // Whether the buffer only waits for the backward at the peak.
  bool IsIdle(int index) const {
    const Timeline::Journey& journey = timeline_.journeys[index];
    return journey.is_needed() && journey.carry != Carry::kRecompute &&
           step_.buffers[index].bytes > 0 && !step_.buffers[index].is_held &&
           journey.last_in_forward < timeline_.peak_time &&
           timeline_.peak_time < journey.first_in_backward;
  }

  std::optional<Move> Encode(int index, bool allows_lossy) const {
    const TrainingStep::Buffer& buffer = step_.buffers[index];
    const Timeline::Journey& journey = timeline_.journeys[index];
    if (!buffer.encoding || journey.carry != Carry::kKeep ||
        (journey.must_be_exact && !buffer.encodes_exactly()) ||
        (buffer.encoding == TrainingStep::Encoding::kFp8 && !allows_lossy))
      return std::nullopt;
    return Move{.buffer = index,
                .carry = Carry::kEncode,
                .gain = buffer.bytes - step_.codecs[index].bytes,
                .seconds = step_.codecs[index].seconds,
                .time = journey.first_in_backward};
  }

  std::optional<Move> Recompute(int index) {
    const TrainingStep::Buffer& buffer = step_.buffers[index];
    if (!buffer.can_repeat) return std::nullopt;
    Move move{.buffer = index,
              .carry = Carry::kRecompute,
              .gain = StoredBytes(index),
              .time = std::min(timeline_.journeys[index].first_in_backward,
                               timeline_.repeat_times[buffer.maker])};
    if (move.time <= timeline_.peak_time) return std::nullopt;
    if (timeline_.journeys[index].carry == Carry::kEncode)
      move.seconds -= step_.codecs[index].seconds;
    for (open_ = {index}; !open_.empty();) {
      const int made = open_.back();
      open_.pop_back();
      Repeat(made, move);
    }
    if (move.largest_source > kMaxSourceRatio * buffer.bytes) return std::nullopt;
    if (move.gain < 0 || timeline_.live[move.time] + move.stretch > timeline_.peak())
      return std::nullopt;
    if (move.stretch > 0) move.stretch += timeline_.RecomputedAt(move.time);
    return move;
  }

 private:
  double StoredBytes(int index) const {
    return timeline_.journeys[index].carry == Carry::kEncode ? step_.codecs[index].bytes
                                                             : step_.buffers[index].bytes;
  }

  // Has the maker of a buffer run by the move's time, and opens what that needs in turn.
  void Repeat(int made, Move& move) {
    const int maker = step_.buffers[made].maker;
    if (timeline_.repeat_times[maker] == Timeline::kNever) {
      move.seconds += step_.calls[maker].seconds;
      move.relies_on.push_back(-1 - maker);
    }
    for (const int index : step_.calls[maker].sources) {
      if (std::exchange(seen_[index], move.buffer) == move.buffer) continue;
      const TrainingStep::Buffer& source = step_.buffers[index];
      const Timeline::Journey& journey = timeline_.journeys[index];
      move.largest_source = std::max(move.largest_source, source.bytes);
      if (journey.carry != Carry::kRecompute) {
        Keep(index, move);
        continue;
      }
      const bool is_made_in_time = timeline_.repeat_times[source.maker] < move.time;
      if (!is_made_in_time && journey.is_needed()) move.stretch += source.bytes;
      if (timeline_.repeat_times[source.maker] <= timeline_.peak_time &&
          journey.last_in_backward < timeline_.peak_time)
        move.gain -= source.bytes;
      if (!is_made_in_time || !journey.must_be_exact) open_.push_back(index);
    }
  }

  void Keep(int index, Move& move) const {
    const TrainingStep::Buffer& source = step_.buffers[index];
    const Timeline::Journey& journey = timeline_.journeys[index];
    if (source.bytes == 0 || source.is_held) return;
    move.relies_on.push_back(index);
    if (journey.last_in_backward < timeline_.peak_time || !journey.is_needed()) {
      move.gain -= source.bytes;
    } else if (journey.carry == Carry::kEncode && !source.encodes_exactly()) {
      move.gain -= source.bytes - step_.codecs[index].bytes;
    }
  }

  const TrainingStep& step_;
  const Timeline& timeline_;
  std::vector<int> seen_, open_;
};

// The best first. Among equals, the buffer that waits longest.
std::vector<Move> RankMoves(const TrainingStep& step, const Timeline& timeline,
                            const std::vector<bool>& has_failed, bool allows_lossy) {
  Judge judge(step, timeline);
  std::vector<Move> moves;
  for (int index = 0; index < step.forward_buffers; ++index) {
    if (!judge.IsIdle(index)) continue;
    for (std::optional<Move> move : {judge.Encode(index, allows_lossy), judge.Recompute(index)}) {
      if (move && !has_failed[2 * index + (move->carry == Carry::kEncode)])
        moves.push_back(*std::move(move));
    }
  }
  std::ranges::stable_sort(moves, {}, [](const Move& move) {
    // In single precision, sums of the same terms are equal in any order.
    return std::pair(static_cast<float>(move.gain > 0 ? move.seconds / move.gain : INFINITY),
                     -move.time);
  });
  return moves;
}

// Up to `limit` moves within the cap, none of which changes what another was judged by.
std::vector<Move> Choose(std::vector<Move>& ranked, double quota, double cap, size_t limit) {
  absl::flat_hash_set<int> moved, relied_on;
  std::vector<Move> chosen;
  for (Move& move : ranked) {
    if (move.stretch > cap) continue;
    const auto is_taken = [&](int index) {
      return index < 0 ? relied_on.contains(index) : moved.contains(index);
    };
    if (moved.contains(move.buffer) || relied_on.contains(move.buffer) ||
        std::ranges::any_of(move.relies_on, is_taken))
      continue;
    // A much worse move can wait for the better ones that these may open.
    if (!chosen.empty() &&
        move.seconds * chosen.front().gain > 2 * std::max(chosen.front().seconds, 0.0) * move.gain)
      break;
    moved.insert(move.buffer);
    relied_on.insert(move.relies_on.begin(), move.relies_on.end());
    quota -= move.gain;
    chosen.push_back(std::move(move));
    if (quota <= 0 || chosen.size() == limit) break;
  }
  return chosen;
}

// No estimate shows what these do. Keeping a value may cut a long stretch in two, and a value that
// is in use at the peak may be overwritten once it is recomputed.
std::vector<Move> LastResorts(const TrainingStep& step, const Timeline& timeline) {
  std::vector<Move> moves, sample;
  for (int index = 0; index < step.forward_buffers; ++index) {
    const TrainingStep::Buffer& buffer = step.buffers[index];
    const Timeline::Journey& journey = timeline.journeys[index];
    if (!buffer.can_repeat || !buffer.can_keep || step.calls[buffer.maker].recomputation ||
        journey.first_in_backward > timeline.peak_time ||
        journey.last_in_backward < timeline.peak_time)
      continue;
    moves.push_back({index, journey.carry == Carry::kRecompute ? Carry::kKeep : Carry::kRecompute});
  }
  for (size_t i = 0; i < moves.size(); i += moves.size() / kMaxLastResorts + 1)
    sample.push_back(moves[i]);
  return sample;
}

// What is best for a chain of equal buffers.
double FirstCap(const TrainingStep& step) {
  double bytes = 0, count = 0;
  for (const TrainingStep::Buffer& buffer : step.buffers) {
    if (!buffer.is_saved || buffer.bytes == 0) continue;
    bytes += buffer.bytes;
    ++count;
  }
  return bytes / std::sqrt(std::max(count, 1.0)) / kCapGrowth;
}

}  // namespace

Descent::Descent(const TrainingStep& step, bool allows_lossy) : start_(step.PresentPlan()) {
  KeepBottlenecks(step, start_);
  Plan plan = start_;
  Timeline timeline(step, plan);
  stops_.push_back({0, timeline.peak(), timeline.seconds});
  std::vector<bool> has_failed(2 * plan.size());
  const double share =
      kSharePerRound * std::clamp(std::sqrt(static_cast<double>(step.calls.size()) / kCachedCalls),
                                  1.0, kMaxCoarsening);
  double cap = FirstCap(step);
  size_t limit = SIZE_MAX;
  int trials = 0;
  const auto take = [&](absl::Span<const Move> chosen, double highest_peak) {
    ++trials;
    Plan next = plan;
    for (const Move& move : chosen) next[move.buffer] = move.carry;
    Timeline trial(step, next);
    if (trial.peak() > highest_peak) return false;
    plan = std::move(next);
    timeline = std::move(trial);
    for (const Move& move : chosen) moves_.emplace_back(move.buffer, move.carry);
    if (timeline.peak() < stops_.back().peak)
      stops_.push_back({moves_.size(), timeline.peak(), timeline.seconds});
    return true;
  };
  while (trials < kMaxTrials) {
    std::vector<Move> ranked = RankMoves(step, timeline, has_failed, allows_lossy);
    if (ranked.empty()) {
      const auto helps = [&](const Move& move) { return take({move}, timeline.peak() - 1); };
      if (std::ranges::none_of(LastResorts(step, timeline), helps)) break;
      continue;
    }
    const double least = std::ranges::min_element(ranked, {}, &Move::stretch)->stretch;
    if (least > cap) cap = std::max(least, cap * kCapGrowth);
    const std::vector<Move> chosen = Choose(ranked, share * timeline.peak(), cap, limit);
    limit = SIZE_MAX;
    if (take(chosen, timeline.peak())) continue;
    if (chosen.size() > 1) {
      limit = chosen.size() / 2;
    } else {
      has_failed[2 * chosen.front().buffer + (chosen.front().carry == Carry::kEncode)] = true;
    }
  }
}

Plan Descent::PlanAt(const Stop& stop) const {
  Plan plan = start_;
  for (const auto& [buffer, carry] : absl::MakeSpan(moves_).first(stop.moves)) plan[buffer] = carry;
  return plan;
}

}  // namespace graphopt
