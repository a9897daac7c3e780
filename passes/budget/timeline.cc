#include "passes/budget/timeline.h"

#include <algorithm>

namespace graphopt {
namespace {

using Event = Timeline::Event;
using Kind = Timeline::Event::Kind;
constexpr int kNever = Timeline::kNever;

// Decides which events there are, and in which order.
void Schedule(const TrainingStep& step, const Plan& plan, Timeline& timeline) {
  std::vector<Timeline::Journey>& journeys = timeline.journeys;
  std::vector<int> first_readers(step.forward_buffers, kNever);
  std::vector<int> last_readers(step.forward_buffers, 0);
  for (int index = 0; index < std::ssize(step.calls); ++index) {
    for (const int read : step.calls[index].reads) {
      if (index < step.forward_calls) {
        last_readers[read] = index;
      } else if (step.in_forward(read)) {
        first_readers[read] = std::min(first_readers[read], index);
      }
    }
  }

  std::vector<std::pair<int, Event>> extras;  // Each with the call that it comes before.
  for (int index = step.forward_calls; index-- > 0;) {
    const TrainingStep::Call& call = step.calls[index];
    int reader = kNever;
    bool must_be_exact = !call.twin;  // What the backward repeats already has been judged.
    for (const int made : call.makes) {
      if (plan[made] != Carry::kRecompute) continue;
      reader = std::min(reader, first_readers[made]);
      must_be_exact |= journeys[made].must_be_exact;
    }
    if (reader == kNever) continue;
    extras.push_back({reader, {Kind::kRepeat, index}});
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
    extras.push_back({std::max(last_readers[index], buffer.maker) + 1, {Kind::kEncode, index}});
    extras.push_back({first_readers[index], {Kind::kDecode, index}});
  }
  extras.push_back({step.forward_calls, {Kind::kBetween}});

  std::ranges::sort(extras, {}, [](const std::pair<int, Event>& each) {
    return std::tuple(each.first, each.second.kind, each.second.subject);
  });
  auto extra = extras.begin();
  for (int index = 0; index < std::ssize(step.calls); ++index) {
    for (; extra != extras.end() && extra->first == index; ++extra) {
      if (extra->second.kind == Kind::kBetween) timeline.turn = std::ssize(timeline.events);
      timeline.events.push_back(extra->second);
    }
    timeline.events.push_back({Kind::kCall, index});
  }
}

// Counts allocations. A buffer of the forward has up to three: itself, its code and its copy.
class Counter {
 public:
  Counter(const TrainingStep& step, Timeline& timeline)
      : step_(step),
        timeline_(timeline),
        end_(static_cast<int>(timeline.events.size()) - 1),
        allocations_(step.buffers.size() + 2 * static_cast<size_t>(step.forward_buffers)) {}

  void FindLifetimes() {
    for (int time = end_, kernel_end = end_; time >= 0; --time) {
      const TrainingStep::Call* call = CallAt(time);
      int needed_until = time;
      if (call != nullptr && call->fuses_into_readers) {
        // A code generator computes it inside a lone reader, or inside the kernel at hand.
        ForEachMade(time, [&](Allocation& made, int buffer) {
          made.is_fused = !made.is_stored && !step_.buffers[buffer].is_held &&
                          (made.readers == 1 || call->reads.empty() || made.death <= kernel_end);
          if (made.is_fused) needed_until = std::max(time, made.death);
        });
      }
      const bool fuses = call != nullptr && call->fuses_operands;
      if (!fuses) kernel_end = time - 1;
      ForEachRead(time, [&](Allocation& read, int buffer) {
        read.death = std::max(read.death, needed_until);
        read.is_stored |= !fuses || Crosses(time, buffer);
        ++read.readers;
        if (step_.in_forward(buffer)) NoteRead(time, timeline_.journeys[buffer]);
      });
    }
  }

  void AddUp(Timeline::Reuse reuse) {
    std::vector<double> freed(end_ + 1), largest_freed(end_ + 1);
    double live = 0;
    for (int time = 0; time <= end_; ++time) {
      double made_bytes = 0;
      ForEachMade(time, [&](Allocation& made, int buffer) {
        if (made.is_fused) return;
        made.bytes = timeline_.events[time].kind == Kind::kEncode
                         ? step_.buffers[buffer].codec.bytes
                         : step_.buffers[buffer].bytes;
        if (step_.buffers[buffer].is_held && &made == &allocations_[buffer]) made.death = end_ + 1;
        made_bytes += made.bytes;
        if (made.death > end_) return;
        freed[std::max(made.death, time)] += made.bytes;
        if (made.death > time)
          largest_freed[made.death] = std::max(largest_freed[made.death], made.bytes);
      });
      live += made_bytes;
      const bool reuses = step_.is_fused ? IsFusedInPlace(time, made_bytes, largest_freed[time])
                                         : reuse != Timeline::Reuse::kNone && IsInPlace(time);
      timeline_.live.push_back(live + Transient(time) - (reuses ? made_bytes : 0));
      live -= freed[time];
    }
  }

 private:
  struct Allocation {
    double bytes = 0;
    int death = 0;
    int readers = 0;
    bool is_stored = false;  // A reader needs it in memory.
    bool is_fused = false;   // It never is.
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

  bool IsInPlace(int time) {
    const TrainingStep::Call* call = CallAt(time);
    return call != nullptr && std::ranges::any_of(call->overwritable, [&](int buffer) {
             const Allocation& operand = AllocationAt(time, buffer);
             return operand.death == time && !Crosses(time, buffer) &&
                    operand.bytes == step_.buffers[call->makes.front()].bytes;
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
      return step_.buffers[subject].codec.encoding_bytes - step_.buffers[subject].codec.bytes;
    if (kind == Kind::kDecode)
      return std::max(step_.buffers[subject].codec.decoding_bytes - step_.buffers[subject].bytes,
                      0.);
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
};

}  // namespace

Timeline::Timeline(const TrainingStep& step, const Plan& plan, Reuse reuse)
    : journeys(step.forward_buffers), repeat_times(step.forward_calls, kNever) {
  Schedule(step, plan, *this);
  Counter counter(step, *this);
  counter.FindLifetimes();
  counter.AddUp(reuse);
  peak_time = static_cast<int>(std::ranges::max_element(live) - live.begin());

  recomputed.resize(events.size());
  for (int time = 0, run_start = 0; time < std::ssize(events); ++time) {
    const auto [kind, subject] = events[time];
    if (kind == Kind::kEncode) seconds += step.buffers[subject].codec.seconds;
    if (kind == Kind::kCall || kind == Kind::kRepeat) seconds += step.calls[subject].seconds;
    if (kind == Kind::kRepeat) repeat_times[subject] = time;
    if (kind != Kind::kCall) continue;
    for (const int made : step.calls[subject].makes) {
      if (time < turn)
        journeys[made].last_in_forward = std::max(journeys[made].last_in_forward, time);
    }
    double bytes = 0;
    for (const auto& [earlier, call] :
         absl::MakeSpan(events).subspan(run_start, time - run_start)) {
      if (earlier != Kind::kRepeat) continue;
      for (const int made : step.calls[call].makes) {
        if (journeys[made].last_in_backward >= time) bytes += step.buffers[made].bytes;
      }
    }
    std::fill(recomputed.begin() + run_start, recomputed.begin() + time + 1, bytes);
    run_start = time + 1;
  }
}

}  // namespace graphopt
