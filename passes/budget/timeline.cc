#include "passes/budget/timeline.h"

#include <algorithm>

namespace graphopt {
namespace {

using Event = Timeline::Event;
using Kind = Timeline::Event::Kind;
constexpr int kNever = Timeline::kNever;

// Puts each extra event before its call. Those before one call keep their order.
void Interleave(const TrainingStep& step, const std::vector<std::pair<int, Event>>& extras,
                Timeline& timeline) {
  std::vector<int> times(step.calls.size());
  for (const auto& [call, event] : extras) ++times[call];
  timeline.events.resize(step.calls.size() + extras.size());
  for (int call = 0, time = 0; call < std::ssize(times); ++call) {
    time += std::exchange(times[call], time);
    timeline.events[time++] = {Kind::kCall, call};
  }
  for (const auto& [call, event] : extras) {
    if (event.kind == Kind::kBetween) timeline.turn = times[call];
    if (event.kind == Kind::kRepeat) timeline.repeat_times[event.subject] = times[call];
    timeline.events[times[call]++] = event;
  }
}

// Decides which events there are, and in which order.
void Schedule(const TrainingStep& step, const Plan& plan, Timeline& timeline) {
  std::vector<Timeline::Journey>& journeys = timeline.journeys;
  std::vector<int> first_readers = step.first_readers;
  std::vector<std::pair<int, Event>> extras, decodings, repeats;  // With the call that follows.
  for (int index = step.forward_calls; index-- > 0;) {
    const TrainingStep::Call& call = step.calls[index];
    int reader = kNever;
    bool must_be_exact = !call.recomputation;  // What the backward repeats already has been judged.
    for (const int made : call.makes) {
      if (plan[made] != Carry::kRecompute) continue;
      reader = std::min(reader, first_readers[made]);
      must_be_exact |= journeys[made].must_be_exact;
    }
    if (reader == kNever) continue;
    repeats.push_back({reader, {Kind::kRepeat, index}});
    for (const int source : call.sources) {
      first_readers[source] = std::min(first_readers[source], reader);
      journeys[source].must_be_exact |= must_be_exact;
    }
  }
  for (int index = 0; index < step.forward_buffers; ++index) {
    const TrainingStep::Buffer& buffer = step.buffers[index];
    Timeline::Journey& journey = journeys[index];
    journey.carry = plan[index];
    if (journey.carry != Carry::kEncode) continue;
    if (first_readers[index] == kNever || (journey.must_be_exact && !buffer.encodes_exactly())) {
      journey.carry = Carry::kKeep;
      continue;
    }
    extras.push_back(
        {std::max(step.last_readers[index], buffer.maker) + 1, {Kind::kEncode, index}});
    decodings.push_back({first_readers[index], {Kind::kDecode, index}});
  }
  extras.push_back({step.forward_calls, {Kind::kBetween}});
  extras.insert(extras.end(), decodings.begin(), decodings.end());
  extras.insert(extras.end(), repeats.rbegin(), repeats.rend());
  Interleave(step, extras, timeline);
}

// Counts allocations. A buffer of the forward has up to three: itself, its code and its copy.
class Counter {
 public:
  Counter(const TrainingStep& step, Timeline& timeline)
      : step_(step),
        timeline_(timeline),
        end_(static_cast<int>(timeline.events.size()) - 1),
        allocations_(step.buffers.size() + 2 * static_cast<size_t>(step.forward_buffers)),
        freed_(timeline.events.size()) {}

  void FindLifetimes() {
    for (int time = end_, kernel_end = end_; time >= 0; --time) {
      const TrainingStep::Call* call = CallAt(time);
      int needed_until = time;
      if (call != nullptr && call->fuses_into_readers) {
        // A code generator computes it inside a lone reader, or inside the kernel at hand.
        ForEachMade(time, [&](Allocation& made, int buffer) {
          made.is_stored |= call->is_costly && made.has_several_readers && made.is_reduced;
          made.is_fused = !made.is_stored && !step_.buffers[buffer].is_held &&
                          ((made.is_read && !made.has_several_readers) || call->reads.empty() ||
                           made.death <= kernel_end);
          if (made.is_fused) needed_until = std::max(time, made.death);
        });
      }
      const bool fuses = call != nullptr && call->fuses_operands;
      if (!fuses) kernel_end = time - 1;
      ForEachRead(time, [&](Allocation& read, int buffer) {
        read.death = std::max(read.death, needed_until);
        read.is_stored |= !fuses || Crosses(time, buffer);
        read.is_reduced |= call != nullptr && call->is_reduction;
        read.has_several_readers |= std::exchange(read.is_read, true);
        if (step_.in_forward(buffer)) NoteRead(time, timeline_.journeys[buffer]);
      });
    }
  }

  void AddUp(Timeline::Reuse reuse) {
    timeline_.live.reserve(end_ + 1);
    double live = 0;
    for (int time = 0; time <= end_; ++time) {
      double made_bytes = 0;
      ForEachMade(time, [&](Allocation& made, int buffer) {
        if (made.is_fused) return;
        const double bytes = timeline_.events[time].kind == Kind::kEncode
                                 ? step_.codecs[buffer].bytes
                                 : step_.buffers[buffer].bytes;
        if (step_.buffers[buffer].is_held && &made == &allocations_[buffer]) made.death = end_ + 1;
        made_bytes += bytes;
        if (made.death > end_) return;
        Freed& freed = freed_[std::max(made.death, time)];
        freed.bytes += bytes;
        if (made.death > time) freed.largest = std::max(freed.largest, bytes);
      });
      live += made_bytes;
      const bool reuses = step_.is_fused ? IsFusedInPlace(time, made_bytes, freed_[time].largest)
                                         : reuse != Timeline::Reuse::kNone && IsInPlace(time);
      timeline_.live.push_back(live + Transient(time) - (reuses ? made_bytes : 0));
      live -= freed_[time].bytes;
      NoteEvent(time);
    }
  }

 private:
  struct Allocation {
    int death = 0;
    bool is_read = false, has_several_readers = false, is_reduced = false;
    bool is_stored = false;  // A reader needs it in memory.
    bool is_fused = false;   // It never is.
  };

  struct Freed {
    double bytes = 0, largest = 0;
  };

  const TrainingStep::Call* CallAt(int time) const {
    const auto [kind, subject] = timeline_.events[time];
    return kind == Kind::kCall || kind == Kind::kRepeat ? &step_.calls[subject] : nullptr;
  }
  Allocation& CopyOf(int buffer) { return allocations_[step_.buffers.size() + buffer]; }
  Allocation& CodeOf(int buffer) { return CopyOf(step_.forward_buffers + buffer); }
  bool IsInBackward(int time, int buffer) const {
    return time > timeline_.turn && step_.in_forward(buffer);
  }
  // Whether the backward reads the forward's own allocation.
  bool Crosses(int time, int buffer) const {
    return IsInBackward(time, buffer) && timeline_.journeys[buffer].carry == Carry::kKeep;
  }
  Allocation& AllocationAt(int time, int buffer) {
    return IsInBackward(time, buffer) && !Crosses(time, buffer) ? CopyOf(buffer)
                                                                : allocations_[buffer];
  }

  template <class Visit>
  void ForEachRead(int time, const Visit& visit) {
    const auto [kind, subject] = timeline_.events[time];
    if (kind == Kind::kEncode) visit(allocations_[subject], subject);
    if (kind == Kind::kDecode) visit(CodeOf(subject), subject);
    const TrainingStep::Call* call = CallAt(time);
    if (call == nullptr) return;
    for (const int buffer : kind == Kind::kRepeat ? call->sources : call->reads)
      visit(AllocationAt(time, buffer), buffer);
  }

  template <class Visit>
  void ForEachMade(int time, const Visit& visit) {
    const auto [kind, subject] = timeline_.events[time];
    if (kind == Kind::kEncode) visit(CodeOf(subject), subject);
    if (kind == Kind::kDecode) visit(CopyOf(subject), subject);
    if (kind == Kind::kBetween) {
      for (int buffer = step_.forward_buffers; buffer < std::ssize(step_.buffers); ++buffer) {
        if (step_.buffers[buffer].is_held) visit(allocations_[buffer], buffer);  // A tangent.
      }
    }
    const TrainingStep::Call* call = CallAt(time);
    if (call == nullptr) return;
    for (const int buffer : call->makes) {
      if (kind == Kind::kCall) {
        visit(allocations_[buffer], buffer);
      } else if (timeline_.journeys[buffer].carry == Carry::kRecompute) {
        visit(CopyOf(buffer), buffer);
      }
    }
  }

  void NoteRead(int time, Timeline::Journey& journey) const {
    int& last = time > timeline_.turn ? journey.last_in_backward : journey.last_in_forward;
    last = std::max(last, time);
    if (time > timeline_.turn) journey.first_in_backward = time;
  }

  void NoteEvent(int time) {
    const auto [kind, subject] = timeline_.events[time];
    if (kind == Kind::kEncode) timeline_.seconds += step_.codecs[subject].seconds;
    if (CallAt(time) != nullptr) timeline_.seconds += step_.calls[subject].seconds;
    if (kind != Kind::kCall) return;
    if (time < timeline_.turn) {
      for (const int made : step_.calls[subject].makes) NoteRead(time, timeline_.journeys[made]);
    }
    Timeline::Run run{.first = std::exchange(run_start_, time + 1), .call = time};
    for (int earlier = run.first; earlier < time; ++earlier) {
      if (timeline_.events[earlier].kind != Kind::kRepeat) continue;
      for (const int made : CallAt(earlier)->makes) {
        if (timeline_.journeys[made].last_in_backward >= time)
          run.bytes += step_.buffers[made].bytes;
      }
    }
    if (run.bytes > 0) timeline_.runs.push_back(run);
  }

  bool IsInPlace(int time) {
    const TrainingStep::Call* call = CallAt(time);
    return call != nullptr && std::ranges::any_of(call->overwritable, [&](int buffer) {
             const Allocation& operand = AllocationAt(time, buffer);
             return operand.death == time && !Crosses(time, buffer) &&
                    step_.buffers[buffer].bytes == step_.buffers[call->makes.front()].bytes;
           });
  }

  bool IsFusedInPlace(int time, double made, double largest_freed) const {
    const TrainingStep::Call* call = CallAt(time);
    return call != nullptr && call->fuses_into_readers && made == largest_freed;
  }

  // What the event allocates besides its results.
  double Transient(int time) const {
    const auto [kind, subject] = timeline_.events[time];
    if (kind == Kind::kBetween) return step_.elsewhere;
    if (kind == Kind::kEncode)
      return step_.codecs[subject].encoding_bytes - step_.codecs[subject].bytes;
    if (kind == Kind::kDecode)
      return std::max(step_.codecs[subject].decoding_bytes - step_.buffers[subject].bytes, 0.);
    const TrainingStep::Call& call = step_.calls[subject];
    double bytes = time == end_ ? step_.handover : call.scratch;
    if (kind == Kind::kCall) return bytes;
    for (const int made : call.makes) {  // It also makes again those that were kept.
      if (step_.buffers[made].can_repeat && timeline_.journeys[made].carry != Carry::kRecompute)
        bytes += step_.buffers[made].bytes;
    }
    return bytes;
  }

  const TrainingStep& step_;
  Timeline& timeline_;
  const int end_;
  std::vector<Allocation> allocations_;
  std::vector<Freed> freed_;  // By event.
  int run_start_ = 0;
};

}  // namespace

Timeline::Timeline(const TrainingStep& step, const Plan& plan, Reuse reuse)
    : journeys(step.forward_buffers), repeat_times(step.forward_calls, kNever) {
  Schedule(step, plan, *this);
  Counter counter(step, *this);
  counter.FindLifetimes();
  counter.AddUp(reuse);
  peak_time = static_cast<int>(std::ranges::max_element(live) - live.begin());
}

double Timeline::RecomputedAt(int time) const {
  const auto run = std::ranges::lower_bound(runs, time, {}, &Run::call);
  return run != runs.end() && run->first <= time ? run->bytes : 0;
}

}  // namespace graphopt
