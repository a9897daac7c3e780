// Runs a training step under a plan, on paper: what happens in which order, and what is live then.
//
// A buffer is decoded or recomputed once, right before the backward first needs it.
#pragma once

#include "passes/budget/step.h"

namespace graphopt {

struct Timeline {
  static constexpr int kNever = TrainingStep::kNever;

  struct Event {
    enum class Kind : uint8_t { kCall, kEncode, kBetween, kDecode, kRepeat };
    Kind kind;
    int subject = 0;  // A buffer to encode or decode, and otherwise a call.
  };

  // Of a buffer of the forward. Times are indices of events.
  struct Journey {
    Carry carry = Carry::kKeep;  // As planned, unless a value that must be exact rules that out.
    bool must_be_exact = false;
    int last_in_forward = 0;
    int first_in_backward = kNever, last_in_backward = 0;

    bool is_needed() const { return first_in_backward != kNever; }
  };

  // The repetitions that come right before a call, with the bytes that they leave.
  struct Run {
    int first = 0, call = 0;
    double bytes = 0;
  };

  enum class Reuse : uint8_t { kAsPlanned, kNone };
  Timeline(const TrainingStep& step, const Plan& plan, Reuse reuse = Reuse::kAsPlanned);

  double peak() const { return live[peak_time]; }
  // All that is made again for the same call as the event is.
  double RecomputedAt(int time) const;

  std::vector<Event> events;
  std::vector<double> live;       // Bytes, by event.
  std::vector<Run> runs;          // In order.
  std::vector<Journey> journeys;  // By buffer.
  std::vector<int> repeat_times;  // By call of the forward.
  int turn = 0;                   // Between the forward and the backward.
  int peak_time = 0;
  double seconds = 0;
};

}  // namespace graphopt
